"""A Streaming combiner and reducer: sums the last field over adjacent lines with equal others."""

import sys
from itertools import groupby

pairs = (line.rsplit(b"\t", 1) for line in sys.stdin.buffer)
for key, group in groupby(pairs, lambda pair: pair[0]):
    sys.stdout.buffer.write(b"%s\t%d\n" % (key, sum(int(value) for _, value in group)))
