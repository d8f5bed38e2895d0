"""Reads the files that the W&B client writes: protobuf records in LevelDB's log framing."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32_768, struct.Struct("<IHB")
WHOLE, LAST = 1, 4


def records(path):
    content, place, held = path.read_bytes(), HEADER.size, b""
    while place + HEADER.size <= len(content):
        if BLOCK - place % BLOCK < HEADER.size:
            place += BLOCK - place % BLOCK
            continue
        _, length, kind = HEADER.unpack_from(content, place)
        place += HEADER.size + length
        if place > len(content):
            return
        held += content[place - length : place]
        if kind in (WHOLE, LAST):
            yield Record.FromString(held)
            held = b""


def read(folder):
    """The run ids, the config and the logged rows of all starts in a folder, oldest first."""
    ids, config, rows = set(), {}, []
    for record in (record for path in sorted(folder.glob("wandb/*run-*/*.wandb")) for record in records(path)):
        if record.HasField("run"):
            ids.add(record.run.run_id)
            config |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
        elif record.HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    return ids, config, rows
