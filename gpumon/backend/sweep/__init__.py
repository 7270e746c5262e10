"""A sweep as the workload of a run: its pool of workers, their devices and their candidates."""
