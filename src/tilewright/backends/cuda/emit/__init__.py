"""Makes thread IR, from scheduled IR or from a thread kernel. It decides nothing about the schedule."""
