"""Serve the tests' S3. Print its variables, and then for each line of input what it has counted."""

import runpy
import sys
from pathlib import Path

serve_s3 = runpy.run_path(str(Path(__file__).parents[2] / "tests/support/buckets.py"))["serve_s3"]

with serve_s3() as s3:
    print(*(f"{name}={value}" for name, value in s3.environment.items()), flush=True)
    for _ in sys.stdin:
        seen = [s3.requests.pop(0) for _ in range(len(s3.requests))]
        puts = [(path, size) for method, path, size in seen if method == "PUT"]
        commits = sum("/heads/" in path for path, _ in puts)
        print(len(seen), commits, sum(size for _, size in puts), flush=True)
