import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import Recipe, UserError
from finetune.config.text import decode_text, read_text

WESTERN = [
    "café",
    "Größe und Übermaß",
    "l\u2019été à São João, ação",
    "¿Qué pasó? ¡Sí!",
    "“quoted” \u2014 50 m² at 20 °C, €5…",
    "hääyö på ön",
]
OTHER = [
    ("кошка спит", "cp1251"),
    ("a кот", "koi8_r"),
    ("猫が寝ている", "shift_jis"),
    ("一只猫在睡觉", "gbk"),
    ("一隻貓在睡覺", "big5"),
    ("고양이가 잔다", "euc_kr"),
    ("μια γάτα", "cp1253"),
    ("mały żółty kot", "cp1250"),
    ("un café noir", "mac_roman"),
]


def decode(data, encoding=None):
    return decode_text(data, "a.txt", encoding=encoding, remedy="Set the key.")


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")),
    st.sampled_from(["\r\n", "\r"]),
)
def test_marked_unicode_and_any_line_end_give_the_same_text(text, line_end):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode(f"\ufeff{text}{line_end}x".encode(encoding)) == f"{text}\nx"


@pytest.mark.parametrize("text", WESTERN)
def test_western_text_is_cp1252_with_a_notice(tmp_path, caplog, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a.txt") == text
    assert "a.txt is not UTF-8" in caplog.text and "cp1252" in caplog.text


@pytest.mark.parametrize(("text", "encoding"), OTHER)
def test_other_text_is_refused_until_its_encoding_is_named(text, encoding):
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8 or Western text\. Set the key"):
        decode(text.encode(encoding))
    assert decode(text.encode(encoding), encoding) == text == decode(text.encode(), encoding)


def test_damaged_and_binary_files_are_refused():
    for data in ("café".encode() + b" \xe9", "abc".encode("utf-16")[:-1]):
        with pytest.raises(UserError, match=r"a\.txt is not"):
            decode(data)
    with pytest.raises(UserError, match="control character 0x00 on line 2"):
        decode(b"some text\nmore\0 text")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "output_dir: o\r\n\r\nmodel: {path: m}\r\ndata:\r\n  default_caption: un café\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    assert Recipe.load(tmp_path / "r.yaml").data.default_caption == "un café"
