# What `render` adds to the CPU trial to make baton.yaml.
image: {repository: baton}
secrets:
  clusterToken: {name: baton-token}
