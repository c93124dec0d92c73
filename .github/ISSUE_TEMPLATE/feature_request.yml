name: Feature request
description: Something that your analysis needs and nbvcp lacks
labels: [enhancement]
body:
  - type: textarea
    id: request
    attributes:
      label: What are you trying to do, and how do you do it today?
    validations:
      required: true
