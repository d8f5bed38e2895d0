"""The flags of a run's course: its loss and schedule, and its saves, faults, evaluations and logs."""

from dataclasses import dataclass

from megatron_ext.config.batch_flags import Batch
from megatron_ext.config.flag import of_run, of_start

_SIGNALS = tuple(f"SIG{name}" for name in ("TERM", "INT", "HUP", "USR1", "USR2", "QUIT", "ALRM", "XCPU", "URG", "CONT"))


@dataclass(frozen=True)
class Loss:
    z_loss_coeff: float = of_run(0.0, "Add this times the squared log-sum-exp of each token's logits to the loss.")
    mtp_loss_scaling_factor: float = of_run(
        0.1, "The weight of multi-token prediction's loss, averaged over its layers."
    )
    moe_router_load_balancing_type: tuple[str, ...] = of_run(
        ("aux_loss",),
        "Balance the experts' load over each sample, over the global batch, or both. aux_loss means seq_aux_loss.",
        choices=("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    )
    moe_aux_loss_coeff: tuple[float, ...] = of_run(
        (),
        "The weight of each balance loss, in every layer. The default is 0.01, or 0 with the experts' bias.",
        negative_is_zero=True,
    )
    moe_z_loss_coeff: float = of_run(0.0, "Add this times the squared log-sum-exp of each router's logits.")
    moe_router_bias_update_rate: float = of_run(1e-3, "The step by which the experts' bias moves after each update.")
    moe_router_force_load_balancing: bool = of_run(
        False, "Route by fixed random logits. For benchmarks and tests only."
    )


@dataclass(frozen=True)
class Schedule:
    lr: float | None = of_run(None, "Peak learning rate. Required.")
    min_lr: float = of_run(0.0, "Learning rate at the end of the decay.")
    decoupled_lr: float | None = of_run(None, "Peak learning rate of the word embedding and the output layer.")
    decoupled_min_lr: float | None = of_run(
        None, "Final learning rate of the word embedding and the output layer. The default is --min-lr."
    )
    lr_decay_style: str = of_run(
        "linear", "Shape of the decay.", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_decay_iters: int = of_run(
        0, "The iteration at which the decay ends. The default is the run's last.", replaces=("lr_decay_samples",)
    )
    lr_decay_samples: int = of_run(
        0, "The sample at which the decay ends, with --train-samples.", replaces=("lr_decay_iters",)
    )
    lr_warmup_iters: int = of_run(
        0, "Iterations of linear warm-up.", least=0, replaces=("lr_warmup_samples", "lr_warmup_fraction")
    )
    lr_warmup_samples: int = of_run(
        0,
        "Samples of linear warm-up, with --train-samples.",
        least=0,
        replaces=("lr_warmup_iters", "lr_warmup_fraction"),
    )
    lr_warmup_fraction: float | None = of_run(
        None,
        "Length of the warm-up, as a fraction of the decay's length.",
        below=1,
        replaces=("lr_warmup_iters", "lr_warmup_samples"),
    )
    lr_warmup_init: float = of_run(0.0, "Learning rate at the start of the warm-up.")
    lr_wsd_decay_iters: int = of_run(0, "Iterations in WSD's final decay.", replaces=("lr_wsd_decay_samples",))
    lr_wsd_decay_samples: int = of_run(
        0, "Samples in WSD's final decay, with --train-samples.", replaces=("lr_wsd_decay_iters",)
    )
    lr_wsd_decay_style: str = of_run(
        "exponential", "Shape of WSD's final decay.", choices=("exponential", "linear", "cosine", "minus_sqrt")
    )
    override_opt_param_scheduler: bool = of_start(
        False, "On a resume, let another length of the run move a decay that has begun."
    )
    use_checkpoint_opt_param_scheduler: bool = of_start(False, "On a resume, keep the checkpoint's schedule.")

    def decay_end(self, batch: Batch) -> int:
        """In the unit of the run's length, as is `warmup`."""
        return self.lr_decay_iters or self.lr_decay_samples or batch.train_iters or batch.train_samples

    def warmup(self, batch: Batch) -> float:
        return self.lr_warmup_iters or self.lr_warmup_samples or (self.lr_warmup_fraction or 0) * self.decay_end(batch)


@dataclass(frozen=True)
class Checkpoint:
    save: str = of_start(
        "", "Write checkpoints in this folder: at each interval, on a stop, and at the end.", path=True, remote=True
    )
    save_interval: int = of_run(0, "Iterations between checkpoints.")
    save_interval_in_mins: float | None = of_run(
        None,
        "Minutes between checkpoints that only guard against a crash. The default is 30 without --save-interval.",
        least=1e-6,
    )
    keep_checkpoints: int = of_run(
        0, "Of the checkpoints that are saved under this flag, keep only this many. By default all are kept."
    )
    save_retain_interval: int = of_run(
        0, "Keep the checkpoints at multiples of this iteration. Of the others, keep --keep-checkpoints, or else one."
    )
    async_save: bool = of_start(False, "Go on training while a checkpoint is written, from a copy in host memory.")
    no_save_optim: bool = of_start(False, "Leave Adam's state out of checkpoints.")
    save_wgrads_interval: int = of_start(
        0, "Iterations between saves of every weight's gradient, in wgrads/ under --save."
    )
    ckpt_format: str = of_start(
        "torch_dist",
        "Checkpoints are always torch_dist; another value gets a note.",
        choices=("torch_dist", "torch", "torch_dcp", "fsdp_dtensor", "zarr"),
    )
    load: str = of_start(
        "",
        "Go on from this folder's latest checkpoint. If it is --save and empty, start a new run.",
        path=True,
        remote=True,
    )
    ckpt_step: int | None = of_start(
        None,
        "Load this iteration of --branch-from, --pretrained-checkpoint or --load, in place of the latest.",
        least=0,
    )
    finetune: bool = of_start(False, "Take only the weights from --load, and start at iteration 1.")
    pretrained_checkpoint: str = of_start(
        "", "Fine-tune from this folder while --load has no checkpoint.", path=True, remote=True
    )
    branch_from: str = of_start(
        "",
        "Start a new run from this run's whole state, unless --save already has a checkpoint.",
        path=True,
        remote=True,
    )
    eval_only: bool = of_start(False, "Load, evaluate, record and exit.")
    use_checkpoint_args: bool = of_start(
        False,
        "Refuse a Megatron-LM checkpoint that has no arguments. Those that it has always supply the model's flags.",
    )
    no_load_optim: bool = of_start(
        False, "Go on with a fresh optimizer state, once. When the job restarts, it keeps its new state."
    )
    no_load_rng: bool = of_start(False, "Has no effect, since dropout follows from the seed and the iteration.")
    exit_on_missing_checkpoint: bool = of_start(False, "Refuse to start a new run, even where --load is --save.")

    @property
    def clock_minutes(self) -> float | None:
        """The longest time that a run trains without a save."""
        return self.save_interval_in_mins or (None if self.save_interval else 30)


@dataclass(frozen=True)
class Faults:
    exit_interval: int = of_start(0, "Save and stop at each multiple of this iteration.")
    exit_duration_in_mins: float | None = of_start(None, "Save and stop after this long.", least=1e-6)
    exit_margin_in_mins: float = of_start(
        5.0, "Save and stop this long before SLURM's time limit. The margin is at most a quarter of the limit."
    )
    exit_signal: str = of_start("SIGTERM", "One more signal on which to save and stop.", choices=_SIGNALS)
    exit_signal_handler: bool = of_start(False, "Save and stop on USR1, USR2, TERM, HUP or Ctrl-C. This is always on.")
    distributed_timeout_minutes: float = of_start(
        10.0, "End the job when a rank is silent or stuck for this long.", least=0.05, below=10**6
    )
    spike_factor: float | None = of_run(
        None, "Skip an update whose gradient norm is this many times the recent median, and allow rollbacks.", least=1
    )
    iterations_to_skip: tuple[int, ...] = of_run((), "Iterations whose batches are passed over, counted from 1.")
    skip_patience: int = of_run(10, "After this many skips in a row, roll back, or else end the run.")
    max_rollbacks: int = of_run(3, "The most rollbacks in the whole run, under --spike-factor.", least=0)


@dataclass(frozen=True)
class Evaluation:
    eval_interval: int = of_run(
        1000, "Iterations between evaluations. There is also one at the end, and with 0 only that.", least=0
    )
    eval_iters: int = of_run(
        100, "Global batches in an evaluation, which set --eval-samples. 0 turns evaluation off.", least=0, below=10**7
    )
    eval_samples: int = of_run(
        0,
        "Samples in an evaluation. The default is --eval-iters global batches, as they are at the run's first start.",
        below=10**15,
    )
    eval_samples_per_source: int = of_run(
        512, "The most samples on which each source's own validation loss is measured.", below=10**9
    )
    multiple_validation_sets: bool = of_run(False, "Give each source all of --eval-samples, and print each one's loss.")
    validation_set_names: tuple[str, ...] = of_run((), "A name for each validation source. The default is its path.")
    reset_validation_mixture: bool = of_start(
        False, "Measure on the validation and test data as they are now given, and not as the run began with them."
    )
    full_validation: bool = of_run(False, "Evaluate on all of the validation data, whatever --eval-samples says.")
    eval_tasks: tuple[str, ...] = of_run(
        (), "Tasks of lm-evaluation-harness to score: names, YAML files or folders.", path=True
    )
    eval_tasks_interval: int = of_run(0, "Iterations between scorings of the tasks. The default is --eval-interval.")
    eval_tasks_limit: int = of_run(0, "Score only this many documents of each task. By default all are scored.")
    eval_tasks_fewshot: int | None = of_run(
        None, "Number of solved examples before each question. The default is the task's own.", least=0, below=10**4
    )


@dataclass(frozen=True)
class Logging:
    log_interval: int = of_start(100, "Iterations between lines of the log.")
    log_throughput: bool = of_start(False, "Add TFLOP/s per rank to each line.")
    log_params_norm: bool = of_start(False, "Record the norm of the weights.")
    log_layer_norms: bool = of_start(False, "Record each layer's gradient, weight and update norm, at --log-interval.")
    metrics_file: str = of_start("", "Append one JSON record for each iteration and event.", path=True)
    tensorboard_dir: str = of_start("", "Log to TensorBoard, in this folder.", path=True)
    wandb_project: str = of_start("", "Log to Weights & Biases, in this project.")
    wandb_exp_name: str = of_start("", "The W&B run's name.")
    wandb_entity: str = of_start("", "The W&B team or user.")
    wandb_save_dir: str = of_start(
        "", "Where W&B keeps its files. The default is a local --save, or else the working folder.", path=True
    )
    profile: bool = of_start(False, "Write a PyTorch trace of some iterations, and print where their time went.")
    profile_step_start: int = of_start(10, "The trace starts after this iteration.", least=0)
    profile_step_end: int = of_start(12, "The trace ends with this iteration.")
    profile_ranks: tuple[int, ...] = of_start((0,), "The ranks to trace.", least=0)
    profile_dir: str = of_start("profile", "The folder for the traces.", path=True)


@dataclass(frozen=True)
class Extensions:
    plugin: tuple[str, ...] = of_start(
        (), "Python files or modules with your own parts, loss terms, metrics and flags.", path=True
    )
    accept_plugins: str = of_start(
        "", "Load a checkpoint with plugins other than its own. Give the digest that the error names."
    )
