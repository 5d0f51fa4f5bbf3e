repo:
  namespace: gpuwire
