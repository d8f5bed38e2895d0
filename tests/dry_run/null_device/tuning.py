"""Timing means nothing without a GPU, and Triton would compile each configuration of a kernel to time it."""


def tune_no_kernel(autotuner):
    """fla-core's kernels take their first configuration."""
    make = autotuner.Autotuner.__init__

    def with_one_configuration(self, kernel, names, configurations, *rest, **options):
        make(self, kernel, names, configurations[:1], *rest, **options)

    autotuner.Autotuner.__init__ = with_one_configuration
