version: v2
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  # Only a daemon and a client of one layout version speak this.
  ignore:
    - commd/v1/attach.proto
