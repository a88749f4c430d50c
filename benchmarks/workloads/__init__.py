"""One module for each family. A workload times its part of a `Trial`, then checks the work."""
