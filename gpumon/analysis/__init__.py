"""What a run's events add up to. Nothing here touches a file, a process or a clock."""
