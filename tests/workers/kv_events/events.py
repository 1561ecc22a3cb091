"""KV events as vLLM writes them."""

import msgspec

BLOCK = 16


def stored(hashes, parent=None, tag=None, medium="GPU", size=BLOCK, **more):
    event = {"type": "BlockStored", "block_hashes": list(hashes), "parent_block_hash": parent}
    event |= {"token_ids": [7] * size * len(hashes), "block_size": size, "medium": medium}
    return event | {"lora_id": None, "session_id": tag, **more}


def removed(*hashes, medium="GPU", **more):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium, **more}


def payload(*events):
    return msgspec.msgpack.encode([0.0, events, 0])
