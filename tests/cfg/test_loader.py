import pytest

from detlab.cfg.loader import gather_options, load_settings
from detlab.utils.errors import DetlabError


def test_defaults_then_the_recipe_then_the_config_then_options(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("data: shapes\nrecipe: reference\nlr: 1e-3\nmomentum: 0.5\nepochs: 7\naugment: {mixup: 0.2}\n")
    (tmp_path / "shapes").mkdir()
    settings = load_settings(gather_options({"momentum": 0.6, "time": "2m", "lr": None}, ["augment.hue=0"], config))
    assert (settings.clip, settings.optimizer, settings.lr, settings.momentum) == (10, "sgd", 0.001, 0.6)
    assert (settings.augment.close_mosaic, settings.augment.mixup, settings.augment.hue) == ("10 epochs", 0.2, 0)
    assert (settings.epochs, settings.time, settings.data) == (None, "2m", tmp_path / "shapes")


@pytest.mark.parametrize(
    "content",
    [
        b"epochs: 7\namp: off\n",
        b"\xef\xbb\xbfepochs: 7\r\namp: 'off'\r\n",
        "---\n# d\xe9j\xe0\nepochs: 7.0  \namp: false".encode("utf-16"),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "config.yaml").write_bytes(content)
    settings = load_settings(gather_options({"data": "."}, config=tmp_path / "config.yaml"))
    assert (settings.epochs, settings.amp) == (7, "off")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("augment: {mosiac: 0}", "Did you mean 'mosaic'"),
        ("lr: 1\nlr: 2", "line 2: 'lr' is given twice"),
        ("lr: 0,01", "lr is '0,01'"),
        ("augment:\n\tmosaic: 0", "not tabs"),
        ("lr: !!python/object/apply:print [1]", "not valid YAML"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)), "expands to more"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(DetlabError, match=rf"config\.yaml.*{message}"):
        gather_options({}, config=tmp_path / "config.yaml")
