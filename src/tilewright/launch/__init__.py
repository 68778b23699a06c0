"""The kernel object: its signature, its compiled forms, and the path from a call to the device."""
