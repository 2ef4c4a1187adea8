import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from topo_gait import LDA, InputError, SignatureTransformer, signature


def test_pandas_output_names_columns_and_keeps_index(get_short_walk):
    walks = pd.Series({f"walk {person}": get_short_walk(person, 90) for person in range(3)})
    pipeline = make_pipeline(SignatureTransformer(), LDA()).set_output(transform="pandas")
    pipeline = clone(pipeline)
    projected = pipeline.fit_transform(walks, [0, 1, 2])
    assert projected.index.equals(walks.index)
    assert list(projected) == list(pipeline.get_feature_names_out()) == ["lda0", "lda1"]
    counts = pipeline[0].transform(walks).loc["walk 1"]
    expected = signature(walks["walk 1"])
    assert counts["top H1 alive 5"] == expected[5, 10] > 0
    assert counts["right H0 born 3"] == expected[2, 7]


def test_feature_names_are_unique_for_all_planes():
    assert len(set(SignatureTransformer(planes=32).get_feature_names_out())) == 64 * 48


def test_set_output_rejects_unknown_container():
    with pytest.raises(InputError, match="'pandas' or None, got 'polars'"):
        LDA().set_output(transform="polars")


@pytest.mark.parametrize(
    "filtration",
    [{"planes": [(1, 0.3), (0, 1)]}, {"values": lambda volume: volume.mean(axis=0)}],
    ids=["planes", "values"],
)
def test_transformer_accepts_any_filtration(get_short_walk, filtration):
    walk = get_short_walk(0, 90)
    features = SignatureTransformer(**filtration).set_output(transform="pandas").transform([walk])
    assert features.iloc[0].tolist() == signature(walk, **filtration).ravel().tolist()


def test_ambiguous_arguments_raise_input_error(get_short_walk):
    walk = get_short_walk(0, 90)
    with pytest.raises(InputError, match=r"pass \[walk\]"):
        SignatureTransformer().transform(walk)
    with pytest.raises(InputError, match="not both"):
        SignatureTransformer(planes=16, values=[[1]]).transform([walk])
