"""A transformers tokenizer, with one addition: markers inside a user's text stay text."""

import functools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from hintrl.errors import HintRLError, first_line
from hintrl.support.storage import read_json
from hintrl.text import thoughts

_BREAK = "\U0010ffff"  # a noncharacter, put inside a marker so that it is not matched, then normalised away
# A model writes these within its reply, even where its tokenizer flags them as special.
_THOUGHT_TAGS = (thoughts.START, thoughts.END)
_REPLY_TAGS = (*_THOUGHT_TAGS, "<tool_call>", "</tool_call>")


class Tokenizer:
    def __init__(self, inner: Any) -> None:
        self.inner = inner
        vocabulary = inner.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))  # in characters
        self.eos_id: int | None = inner.eos_token_id
        adds_bos = inner.bos_token_id is not None and inner.encode("a")[:1] == [inner.bos_token_id]
        self.start_ids: list[int] = [inner.bos_token_id] if adds_bos else []
        # Some role markers, such as DeepSeek's, are not flagged as special; the template gives them away.
        added = [token for token in inner.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        markers = [token for token in added if token.special or token.content in str(inner.chat_template)]
        self._inside_marker = _after_first_character([token.content for token in markers])
        self._inside_other_marker = _after_first_character([x.content for x in markers if x.content not in _REPLY_TAGS])
        self._inside_added_token = _after_first_character([token.content for token in added])
        special = {number: token.content for number, token in inner.added_tokens_decoder.items() if token.special}
        self._special_tags = [tag for tag in special.values() if tag in _REPLY_TAGS]
        self._inside_other_special = _after_first_character([x for x in special.values() if x not in _REPLY_TAGS])
        self._unshown_ids = {number for number, content in special.items() if content not in _THOUGHT_TAGS}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it advises installing torch
        from transformers import AutoTokenizer  # slow to import

        if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.*")):
            raise HintRLError(f"{folder} has no tokenizer: no tokenizer.json, SentencePiece model or vocabulary.")
        try:
            inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            processors_file = folder / "chat_template.json"  # of a model that also sees images
            if not inner.chat_template and processors_file.exists():
                inner.chat_template = read_json(processors_file)["chat_template"]
            return cls(inner)
        except Exception as error:
            raise HintRLError(f"Cannot load the tokenizer in {folder} ({first_line(error)}).") from error

    def save(self, folder: Path) -> None:
        """Saves the tokenizer, with the names that transformers 4 knows, which 5 reads too."""
        self.inner.save_pretrained(folder)
        config = json.loads((file := folder / "tokenizer_config.json").read_text("utf-8"))
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if named := config.pop("model_specific_special_tokens", None):
            config["extra_special_tokens"] = named
        file.write_text(json.dumps(config, indent=2), "utf-8")

    def turn_end_id(self) -> int | None:
        """The token with which the chat template ends a reply. A base model's files often name only its end of text."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _BREAK}]
        try:
            text = self.inner.apply_chat_template(chat, tokenize=False) if self.inner.chat_template else ""
        except jinja2.TemplateError:  # it is reported when a prompt is made, if that is refused too
            return None
        following = self.encode(text.partition(_BREAK)[2].strip())[:1]
        marker = self.inner.added_tokens_decoder.get(following[0]) if following else None
        return following[0] if marker else None

    def protect(self, text: str, every_added_token: bool = False) -> str:
        """Marks `text` so that `encode` finds no marker in it, or no token at all that was added to the vocabulary."""
        inside = self._inside_added_token if every_added_token else self._inside_marker
        return _broken(inside, text)

    def protect_reply(self, text: str) -> str:
        """Marks an earlier reply as `protect` does, but for the tags of its thought and its calls."""
        return _broken(self._inside_other_marker, text)

    def fewest_tokens(self, texts: Iterable[str]) -> int:
        """A lower bound that costs nothing, however long the texts are."""
        return sum(map(len, texts)) // self.longest_token

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS."""
        if _BREAK not in text:
            return self.inner.encode(text, add_special_tokens=False, verbose=False)
        if hasattr(self.inner, "backend_tokenizer"):
            return self._protecting_backend.encode(text, add_special_tokens=False).ids
        return [token for piece in text.split(_BREAK) for token in self.encode(piece)]

    def encode_response(self, text: str) -> list[int]:
        """Supplied text as the model would write it: `<think>` is a token, but a chat marker is text."""
        if any(tag in text for tag in self._special_tags):
            return self.encode(_broken(self._inside_other_special, text))
        return self.inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, tokens: Sequence[int], keep_markers: bool = False) -> str:
        """The text of some tokens. Think tags always stay in it, since an answer counts only after them."""
        shown = list(tokens) if keep_markers else [token for token in tokens if token not in self._unshown_ids]
        return self.inner.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds, markers included. A character of several tokens comes with its last."""
        if not hasattr(self.inner, "backend_tokenizer"):
            return [self.decode([token], keep_markers=True) for token in tokens]
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        backend = self.inner.backend_tokenizer
        pieces = []
        for token in tokens:
            try:
                pieces.append(stream.step(backend, token) or "")
            except Exception:  # it has no narrower type. Stray bytes changed how earlier ones decode, as under Gemma
                stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
                pieces.append("\N{REPLACEMENT CHARACTER}" + (stream.step(backend, token) or ""))
        return pieces

    @functools.cached_property
    def _protecting_backend(self) -> tokenizers.Tokenizer:
        state = json.loads(self.inner.backend_tokenizer.to_str())
        state["truncation"] = state["padding"] = None
        remove_break = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [remove_break, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] = False  # match markers while the breaks are still there
        if state["model"]["type"] == "Unigram":  # its own vocabulary spells the markers too
            special = {token["content"] for token in state["added_tokens"] if token["special"]}
            state["model"]["vocab"] = [[p, -1e4 if p in special else score] for p, score in state["model"]["vocab"]]
        return tokenizers.Tokenizer.from_str(json.dumps(state))


def _broken(inside: re.Pattern[str], text: str) -> str:
    return inside.sub(lambda match: match[0] + _BREAK, text.replace(_BREAK, ""))


def _after_first_character(tokens: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of any of these tokens."""
    return re.compile("|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens) or "(?!)")
