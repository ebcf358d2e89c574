"""Converts values to JSON and back, and says when a value would not come back as it was."""

from guild.core.codec.codec import Codec, SelfWriting, codec_for, plain_json
from guild.core.codec.validation import explain, fail_fast_validator

__all__ = ["Codec", "SelfWriting", "codec_for", "explain", "fail_fast_validator", "plain_json"]
