"""What a workflow's code can call: steps, timers, groups, children and agents."""
