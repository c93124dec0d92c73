name: Bug report
description: An error, a wrong result, or a call that is too slow
labels: [bug]
body:
  - type: textarea
    id: report
    attributes:
      label: What happened, and what did you expect?
      description: Include the code and the whole traceback. An example on `nv.datasets.pbmc()` or `nv.datasets.simulate()` helps most.
    validations:
      required: true
  - type: textarea
    id: versions
    attributes:
      label: Versions
      description: The output of `print(scanpy.logging.print_header())`, after importing nbvcp.
      render: text
