import pytest

from specfleet_api.learning import LearningConfig
from specfleet_runtime.server.annotations import AnnotatedConfig, AnnotationWatcher

FLAGS = AnnotatedConfig(5, 0.25)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "annotations"
    path.write_text(
        'note="a=b\\nspecfleet.dev/k=\\"9\\""\n'
        'specfleet.dev/drain="true"\nspecfleet.dev/k="1"\nspecfleet.dev/min-acceptance="0.5"\n'
        'specfleet.dev/time-per-token="0.12"'
    )
    return path


def test_annotations_override_the_flags_until_they_are_removed(path):
    annotations = AnnotationWatcher(path, FLAGS)
    assert annotations.config == AnnotatedConfig(1, 0.5, 0.12, drain=True)
    path.write_text("")
    annotations.refresh()
    assert annotations.config == FLAGS


@pytest.mark.parametrize("k", ["", "three", "-1", "16", "1.5"])
def test_a_bad_value_is_named_and_changes_nothing_while_the_others_apply(path, caplog, k):
    annotations = AnnotationWatcher(path, FLAGS)
    path.write_text(f'specfleet.dev/k="{k}"\nspecfleet.dev/min-acceptance="nan"\nspecfleet.dev/drain="false"')
    annotations.refresh()
    assert annotations.config == AnnotatedConfig(1, 0.5, drain=False)
    assert "specfleet.dev/k" in caplog.text


def test_a_missing_file_changes_nothing_and_is_logged_once(path, caplog):
    annotations = AnnotationWatcher(path, FLAGS)
    path.unlink()
    annotations.refresh()
    annotations.refresh()
    assert (annotations.config.k, len(caplog.records)) == (1, 1)


def test_the_learning_annotation_is_json_whose_quotes_the_kubelet_has_escaped(tmp_path):
    file = tmp_path / "annotations"
    file.write_text(r'specfleet.dev/learning="{\"lineage\":\"a1\",\"trains\":true,\"from_a_later_release\":1}"')
    annotations = AnnotationWatcher(file, FLAGS)
    assert annotations.config.learning_config == LearningConfig(lineage="a1", trains=True)

    file.write_text(r'specfleet.dev/learning="{\"lineage\":\"../elsewhere\"}"')
    annotations.refresh()
    assert annotations.config.learning_config.lineage == "a1"
