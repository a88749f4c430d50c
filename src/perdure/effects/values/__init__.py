"""Typed values: annotations bring users' objects back from JSON as they went in."""

from perdure.effects.values.codec import Codec, fingerprint, outline
from perdure.effects.values.signature import Signature

__all__ = ["Codec", "Signature", "fingerprint", "outline"]
