# yaml-language-server: $schema=schema.json
# What each rewrite adds. A quarter of a made-up mask is padding, and this batch has a fixed size, so it
# is never cut into pieces. For the gains on real traffic, list your own model with its `inputs`.
title: "The rewrites, one more at a time, CPU"
target: cpu
models:
  - model: workload:bert@4
    read: "last_hidden_state[:, 0]"
backends: [tvm-tiled]
search: op
rewrites:
  - "off"
  - "off,last-layer=on"
  - "off,last-layer=on,packing=on"
  - "off,last-layer=on,packing=on,pieces=auto"
repeats: 3
reuse_builds: true
