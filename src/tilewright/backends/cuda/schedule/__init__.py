"""The passes that make scheduled IR: what is fetched ahead, who does what, and where they wait for each other."""
