"""Write rows of ten floats to S3 with tensorboardX's own writer, and flush that often."""

import itertools
import os
import sys

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from benchmarks.workloads import TEN_FLOATS

_, _, url, uploads, rows = sys.argv
assert os.environ["S3_ENDPOINT"].startswith("http://127.0.0.1:")
writer, steps = EventsWriter(f"{url}/events"), itertools.count()
for left in reversed(range(int(uploads))):
    for row in TEN_FLOATS.make(int(rows)):
        values = [scalar(key, value).value[0] for key, value in row.items()]
        writer.write_event(Event(step=next(steps), summary={"value": values}))
    (writer.flush if left else writer.close)()
print("null")
