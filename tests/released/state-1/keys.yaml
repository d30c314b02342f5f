version: 2
keys:
  - name: ann
    hash: 2ea5408841b9d077f96869d3d64aab1957f0838d6add696502caa339a93d296a
    tokens_per_day: 1000
