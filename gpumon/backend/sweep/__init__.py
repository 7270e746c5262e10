"""A sweep as the subject of a run: its pool of workers, their devices and their candidates."""
