"""The settings of a gait experiment."""

from ml_collections import ConfigDict

from reid_core.errors import require
from reid_core.settings import Settings, at_least, between, one_of
from topo_gait.settings import (
    DEFAULT_METHOD_GROUPS,
    METHOD_GROUPS,
    METRIC_METHOD_GROUP,
    PROTOCOLS,
    SignatureSettings,
    parse_list,
)


class DataSettings(Settings):
    root: str = "data/casia-b"
    """The dataset's directory, with the layout `PERSON/WALK` or `PERSON/WALK/VIEW`."""
    views: str = "090"
    """A list of views, or `all`. It is ignored if the layout has no views."""
    exclude: str = ""
    """A list of people to omit."""
    reference: str = ""
    """The path of the authors' `GaitSignatures.mat`. It adds rows for their signatures, and a table
    of the agreement with them."""
    generated_people: int = at_least(0, 0)
    """If positive, a synthetic dataset of this many people is used instead of `root`."""


class PaperSignatureSettings(SignatureSettings):
    """The settings that come closest to the authors' stored signatures."""

    body_rows: int = between(16, 512, 64, was=128)
    counting: str = one_of("authors", "text", was="text")


class Experiment(Settings):
    """The validated settings of a gait config. Lists are comma-separated strings.

    >>> Experiment.from_dict(default_config().to_dict()).data.views
    '090'
    """

    task: str = one_of("gait")
    data: DataSettings = DataSettings()
    """The dataset, and the subset of it to use."""
    methods: str = ",".join(DEFAULT_METHOD_GROUPS)
    """A list of `paper`, `departures`, `recognizer`, `metric`, `baselines` and, in a config, the
    names given to `plug_in`. The baselines always run, unless the list is only `metric`."""
    protocols: str = "fixed,repeated,unseen"
    """A list of `fixed`, `repeated`, `unseen` and `cross_view`."""
    signature: PaperSignatureSettings = PaperSignatureSettings()
    """The `SignatureSettings` of the `paper` methods."""
    pca_components: int = at_least(1, 200)
    """The maximum number of principal components before the paper's LDA. It is reduced for a
    small training set."""
    repeats: int = at_least(1, 5)
    """The number of random gallery splits in the `repeated` protocol."""
    seed: int = at_least(0, 0)
    """The seed of those splits and the metric, and each plug-in's `random_state` if `None`."""
    cache: str = ""
    """The feature cache directory, which runs can share. By default, it is inside the workdir."""

    def check(self) -> None:
        choices = {"methods": METHOD_GROUPS, "protocols": PROTOCOLS}
        for name, valid_values in choices.items():
            text = getattr(self, name)
            values = parse_list(text)
            require(
                values and {*values} <= {*valid_values},
                f"{name} must be a list of {', '.join(valid_values)}, got {text!r}",
            )
        require(
            METRIC_METHOD_GROUP not in parse_list(self.methods) or self.has_cross_view,
            f"the method {METRIC_METHOD_GROUP} needs cross_view in protocols, got "
            f"{self.protocols!r}",
        )

    @property
    def has_cross_view(self) -> bool:
        return "cross_view" in parse_list(self.protocols)

    @property
    def needs_view_metric(self) -> bool:
        methods = {*parse_list(self.methods)}
        return self.has_cross_view and bool(methods & {"recognizer", METRIC_METHOD_GROUP})


def default_config() -> ConfigDict:
    """Returns the config of the paper's experiments on CASIA-B's side view, for `run_experiment`.

    The config is locked, so assigning to a misspelt key raises an error.

    >>> default_config().data.views
    '090'
    """
    return Experiment().to_config()
