#!/bin/sh
# Stands in for cc where a test builds many generated loops. It takes under a third of the time of
# -O2, which it overrides by coming last.
exec cc "$@" -Og
