"""Several runs read as a sweep: each run's final loss against one flag, as a table and as a plot."""
