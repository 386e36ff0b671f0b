import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from finetune import UserError
from finetune.config import text as reader

WESTERN = [
    "café",
    "Straße",
    "20°C",
    "Größe und Übermaß",
    "l\u2019été à São João, ação",
    "¿Qué pasó? ¡Sí!",
    "“quoted” \u2014 50 m² at 20 °C, €5…",
    "Pöllö lentää yöllä metsässä.",
]
FOREIGN = [
    ("кошка спит", "cp1251"),
    ("a кот", "koi8-r"),
    ("猫が寝ている", "shift_jis"),
    ("一只猫在睡觉", "gbk"),
    ("一隻貓在睡覺", "big5"),
    ("고양이가 잔다", "euc_kr"),
    ("Μια γάτα κοιμάται στον καναπέ.", "cp1253"),  # noqa: RUF001
]
# Under cp1252 these look like Western text, so only the notice tells.
LOOKALIKES = [("mały żółty kot", "cp1250"), ("un café noir", "mac-roman"), ("кот", "cp1251")]
ANY_TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"))


def decode(data, encoding=None):
    return reader.decode(data, "a.txt", encoding=encoding, remedy="Set the key.")


@given(ANY_TEXT, st.sampled_from(["\r\n", "\r"]))
def test_marked_unicode_and_any_line_end_give_the_same_text(text, line_end):
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode(f"\ufeff{text}{line_end}x".encode(encoding)) == (f"{text}\nx", None)


@given(ANY_TEXT, st.sampled_from([None, "cp1252", "cp1251", "gbk", "shift_jis"]))
@example("€5", None)
@example("© 2024", "cp1251")
@example("# coding: cp1252 é", None)
def test_utf8_always_wins_and_a_notice_says_when_it_overrode_the_key(text, encoding):
    read = decode(text.encode(), encoding)
    assert read.text == text
    if encoding and not text.isascii():
        assert read.notice == f"valid Unicode, and read as such although `data.encoding` is {encoding}"
    else:
        assert read.notice is None


@pytest.mark.parametrize("text", WESTERN)
def test_western_text_is_cp1252_with_a_notice(tmp_path, caplog, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert reader.read_text(tmp_path / "a.txt") == text
    assert "a.txt is not UTF-8" in caplog.text and "cp1252" in caplog.text


@pytest.mark.parametrize(("text", "encoding"), FOREIGN)
def test_other_text_is_refused_unless_its_encoding_is_named(text, encoding):
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8 or Western text\. Set the key"):
        decode(text.encode(encoding))


@pytest.mark.parametrize(("text", "encoding"), LOOKALIKES)
def test_text_that_passes_for_western_is_never_read_in_silence(text, encoding):
    assert "cp1252" in decode(text.encode(encoding)).notice


@pytest.mark.parametrize(("text", "encoding"), [*FOREIGN, *LOOKALIKES, ("€5", "cp1252"), ("a cat", "utf-16-le")])
def test_a_named_encoding_is_believed(text, encoding):
    assert decode(text.encode(encoding), encoding) == (text, None)


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        (b"some text\nmore\0 text", None, "control character 0x00 on line 2"),
        ("a cat".encode("utf-16-le"), None, "UTF-16 without a byte order mark"),
        ("abc".encode("utf-16")[:-1], None, "not plain text"),
        (b"a cat \x81", "shift_jis", "is not shift_jis text"),
    ],
)
def test_damaged_and_binary_files_are_refused(data, encoding, message):
    with pytest.raises(UserError, match=f"{message}.*Set the key"):
        decode(data, encoding)
