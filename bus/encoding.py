"""Text files as people save them: Notepad adds a byte order mark, and PowerShell writes UTF-16."""

import codecs


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins so. It drops the byte order mark."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decoded(saved: bytes, errors: str = "strict") -> str:
    return saved.decode(encoding_of(saved), errors)
