"""These pass under tokenizers 0.x and 1.x."""

import pytest
from language_model.saved import PADDING, TRUNCATION, Saved, added, byte_level_tokenizer, sentence_piece_tokenizer
from llm.files import Files
from llm.tokenizer import Tokenizer

DROPOUT = {"model": byte_level_tokenizer()["model"] | {"dropout": 1.0}}


def load(folder, description, **settings):
    saved = Saved(folder)
    saved.files |= {"tokenizer.json": description, "tokenizer_config.json": settings}
    return Tokenizer(Files(saved.write()))


@pytest.mark.parametrize("leftover", [TRUNCATION, PADDING, DROPOUT], ids=["truncation", "padding", "dropout"])
def test_settings_for_training_leave_the_prompt_whole(tmp_path, leftover):
    description = byte_level_tokenizer() | leftover
    expected = [description["model"]["vocab"][token] for token in ("<s>", "the", "Ġc", "at")]
    assert load(tmp_path, description).encode("the cat") == expected


def test_tokens_that_only_the_settings_list_are_added(tmp_path):
    listed = {"264": added(264, "<end>"), "263": added(263, "<tool>", special=False)}
    tokenizer = load(tmp_path, byte_level_tokenizer(), added_tokens_decoder=listed, pad_token={"content": "<pad>"})
    tokens = tokenizer.encode("<tool><end><pad>")
    assert tokens == [1, 263, 264, 265]
    assert "".join(tokenizer.pieces(tokens)) == "<tool>"


@pytest.mark.parametrize("describe", [byte_level_tokenizer, sentence_piece_tokenizer])
def test_text_arrives_in_whole_characters(tmp_path, describe):
    tokenizer, text = load(tmp_path, describe()), "the  cat é 猫🐈 at\nthe"
    pieces = list(tokenizer.pieces(tokenizer.encode(text)))
    assert "".join(pieces) == text and {"é", "猫", "🐈"} <= set(pieces)


@pytest.mark.parametrize("describe", [byte_level_tokenizer, sentence_piece_tokenizer])
def test_a_broken_character_or_a_padded_id_does_not_stop_the_text(tmp_path, describe):
    tokenizer = load(tmp_path, describe())
    broken = tokenizer.encode("é猫")[:-2]
    assert "".join(tokenizer.pieces(broken)) == "é\N{REPLACEMENT CHARACTER}"
    assert "".join(tokenizer.pieces([*broken, *tokenizer.encode(" cat")])) == "é\N{REPLACEMENT CHARACTER} cat"
    assert "".join(tokenizer.pieces([*tokenizer.encode("the"), 271, *tokenizer.encode(" cat")])) == "the cat"
