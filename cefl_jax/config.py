"""The settings that all recipes share. A recipe's own settings are in its module.

A field's name is its key in configs, on the command line and in `config.json`: never rename one.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reid_core.errors import require
from reid_core.settings import Settings, at_least, between, define_setting, one_of

_MIN_INPUT_SIDE = 32  # The smallest input height or width, in pixels.


class Data(Settings):
    """The dataset."""

    root: str = define_setting("", free=True)
    """The dataset directory, or a directory up to two levels above it."""
    name: str = ""
    """Selects the dataset when `root` contains several: `market`, `duke`, `msmt`,
    `cuhk03_detected`, `cuhk03_labeled`, `occluded_duke`, `personx` or `veri`."""
    source: str = "folder"
    """The data source: `folder`, `generated`, `tfds`, or the name of a plug-in."""
    people: int = between(4, 100_000, 96)
    """The number of synthetic training identities. Half as many are generated for testing."""
    holdout: int = at_least(0, 0)
    """If above 0, evaluates on a validation split instead of the test split: the training
    identities whose number is divisible by this value."""
    cache_gb: float = at_least(0, 4.0, free=True)
    """The memory limit in GB for decoded training images, or for the activations of
    `train.cache_frozen`. Images beyond the limit are decoded on every use."""


class ModelSettings(Settings):
    """The initial model. A zero or empty value keeps the initial model's own."""

    init: str = define_setting("", free=True)
    """The initial model: a model directory, a weights file, a short name or a hub name. If empty,
    `backbone` is initialised randomly."""
    partial_init: bool = False
    """Loads the tensors of `init` that fit a plug-in backbone, and initialises the others."""
    backbone: str = ""
    """The backbone's name. A built-in one is read only if `init` is empty."""
    head: str = ""
    """The name of a plug-in head, which replaces the initial model's heads."""
    ibn: bool = False
    """Uses instance normalisation in the early stages (IBN-Net). Read only if `init` is empty."""
    height: int = between(0, 1024, 0)
    """The input height in pixels. Here and below, 0 or empty keeps the initial model's value."""
    width: int = between(0, 1024, 0)
    """The input width in pixels."""
    last_stride: int = one_of(0, 1, 2)
    """The stride of a ResNet's last stage: 1 or 2."""
    pooling: str = one_of("", "average", "gem")
    """Global pooling: `average`, or `gem` for the generalised mean (GeM) with exponent 3."""
    mean: tuple[float, ...] = ()
    """The RGB means, from 0 to 1, that the input is standardised with."""
    std: tuple[float, ...] = ()
    """The RGB standard deviations that the input is standardised with."""
    drop_relu: bool = False
    """Removes the final ReLU of an imported head before training."""

    def check(self) -> None:
        require(
            not any(0 < side < _MIN_INPUT_SIDE for side in (self.height, self.width)),
            f"model.height and model.width must be at least {_MIN_INPUT_SIDE}, or 0, "
            f"got {self.height} and {self.width}.",
        )

    def get_architecture_overrides(self) -> dict[str, Any]:
        """Returns the `Architecture` fields that these settings override, by name."""
        values = {
            "height": self.height,
            "width": self.width,
            "last_stride": self.last_stride,
            "pooling": self.pooling,
        }
        return {name: value for name, value in values.items() if value}


class Train(Settings):
    """Optimisation, the schedule and checkpoints."""

    epochs: int = at_least(1, 60)
    """The number of epochs. Raising it extends a finished run."""
    steps_per_epoch: int = at_least(0, 0)
    """0 means one pass over the images. Neighbours and clusters are recomputed every epoch."""
    minutes: float = at_least(0, 0.0)
    """If above 0, a time limit: the run is shortened to the steps that fit on this machine."""
    batch_size: int = between(4, 65_536, 40)
    """The global batch size, over all devices."""
    norm_group: int = at_least(0, 0)
    """The number of images that share BatchNorm statistics, on any number of devices. 0 means the
    whole batch."""
    optimiser: str = "adam"
    """`adam`, `adam_l2`, `sgd`, or the name of a plug-in."""
    learning_rate: float = at_least(0, 3.5e-4)
    """The peak learning rate, reached after the warm-up."""
    weight_decay: float = at_least(0, 5e-4)
    """The weight decay. `adam` decouples it (AdamW), so a step shrinks the weights by the learning
    rate times this. `adam_l2` and `sgd` add it to the gradient, which is much stronger in Adam."""
    schedule: str = one_of("cosine", "constant")
    """The learning rate schedule after the warm-up: `cosine` decay to 0, or `constant`."""
    warmup: float = between(0, 0.9, 0.03)
    """The length of the learning rate warm-up, as a fraction of the run."""
    average: float = between(0, 1, 0.0)
    """The window of the weights' exponential moving average (EMA), as a fraction of the run. If
    above 0, the saved model is the EMA."""
    average_decay: float = between(0, 1, 1.0)
    """The upper limit of the EMA's decay per step. With `average` = 1, the decay is Mean Teacher's:
    `min(1 - 1 / step, average_decay)`."""
    frozen_stages: int = at_least(0, 0)
    """The number of leading backbone stages that are frozen. The built-in backbones have five."""
    cache_frozen: bool = False
    """Computes the frozen stages' activations once, if they fit in `data.cache_gb`. Shifts and
    random erasing then apply to the feature maps, and colour jitter is off."""
    precision: str = one_of("auto", "float32", "bfloat16")
    """The dtype of activations. `auto` is bfloat16 on accelerators and float32 on the CPU."""
    checkpoint_steps: int = at_least(1, 5000, free=True)
    """The maximum number of steps between checkpoints. One is also saved after each epoch, if
    that takes a small fraction of the run's time."""
    keep_epochs: int = at_least(0, 0, free=True)
    """If above 0, retains a checkpoint at this interval in epochs. Otherwise only the latest is
    retained."""
    score_epochs: int = at_least(0, 0, free=True)
    """If above 0, evaluates at this interval in epochs, for the curves and `history.csv`."""
    callbacks: tuple[str, ...] = define_setting((), free=True)
    """The names of the plug-in callbacks, which receive the metrics."""
    debug: bool = define_setting(False, free=True)
    """Runs each step eagerly on one device, so that NumPy and breakpoints work in a loss."""

    def check(self) -> None:
        divisors = [size for size in range(2, self.batch_size + 1) if self.batch_size % size == 0]
        require(
            not self.norm_group or self.norm_group in divisors,
            f"train.norm_group is {self.norm_group}; with train.batch_size = {self.batch_size} "
            f"it can be {', '.join(map(str, divisors))}.",
        )

    def check_instances(self, name: str, each: int) -> None:
        """Raises `InputError` unless a batch holds `each` images of each of two or more labels.

        Args:
            name: The dotted name of the setting that `each` comes from, for the error message.
            each: The number of images per label in a batch.
        """
        require(
            self.batch_size % each == 0 and self.batch_size > each,
            f"train.batch_size is {self.batch_size}, and must be a multiple of {name} = {each} "
            f"that is at least {2 * each}.",
        )


class Augment(Settings):
    """Data augmentation."""

    flip: bool = True
    """Flips each image horizontally with probability 0.5."""
    shift: float = between(0, 0.5, 0.08)
    """The maximum random translation, as a fraction of the image width."""
    erase: float = between(0, 1, 0.5)
    """The probability of random erasing."""
    jitter: float = between(0, 1, 0.1)
    """Colour jitter: the maximum relative change of brightness and of contrast."""


class Positives(Settings):
    """The source of style-transferred positives, which show an image as another camera would."""

    source: str = one_of("auto", "camstyle", "colour", "none")
    """`camstyle`, `colour` (colour transfer) or `none`. `auto` is `camstyle` if its directory
    exists; otherwise it is `none` with `cefl.pairs`, and `colour` without."""
    folder: str = define_setting("", free=True)
    """The directory of CamStyle images; by default the dataset's `bounding_box_train_camstyle`."""


class Experiment(Settings):
    """The validated settings of a config, which a recipe receives as `run.config`."""

    task: str = one_of("reid")
    recipe: str = "cefl"
    """`cefl`, `cluster`, `instant`, `pretrain`, `camstyle`, or the name of a plug-in."""
    extra_losses: tuple[str, ...] = ()
    """The names of the plug-in losses that are added to the recipe's loss."""
    seed: int = between(0, 2**31 - 1, 0)
    """The random seed of batch sampling, augmentation, weight initialisation and synthetic data."""
    trapezoid_map: bool = False
    """Computes mAP with the trapezoid rule, as Market-1501's MATLAB evaluation code does."""
    data: Data = Data()
    model: ModelSettings = ModelSettings()
    train: Train = Train()
    augment: Augment = Augment()
    positives: Positives = Positives()
    parts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The components in use, by name: the recipe, the data source, the optimiser and plug-ins."""
