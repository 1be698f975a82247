version: v2
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  # Only programs of one release speak these.
  ignore:
    - commd/v1/attach.proto
    - commd/v1/nodes.proto
