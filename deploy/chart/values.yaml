# The values of the Cloister chart. docs/kubernetes.md is the guide.
# Nothing here is trusted: owners and clients attest the enclaves, whatever these values say.

# Required: sgx, tdx, snp or simulated. The simulated platform protects nothing.
platform: ""

images:
  # The image of the `cloister` command, from `make image`. It runs everything outside the enclaves,
  # and on the simulated platform it also runs every role.
  tools: ""
  # The enclave images, from `deploy/container.py build`. Set one for each role that you use, and
  # name it by digest.
  keys: ""
  serve: ""
  train: ""
  job: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

s3:
  # The name of a Secret with the buckets' variables, which docs/storage.md lists. For S3, those are
  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and either AWS_REGION or AWS_ENDPOINT_URL. Running pods
  # follow a change to the Secret.
  secret: ""

# The key service.
keys:
  # To use another release's key service instead of starting one, its URL as https://host:port.
  url: ""
  replicas: 3
  # Where the replicas keep their state. Set either `store`, a bucket's URL, or `volume`, a
  # Kubernetes volume source that all replicas can write to. On a real platform, only `store` works.
  store: ""
  volume: {}
  # The join policy, which says what may become a replica. It is TOML text, and becomes the [policy]
  # table of the settings. By default, only this image is accepted, on up-to-date machines.
  policy: ""
  # The public keys of the only owners who may create services and add models. By default, anyone may.
  owners: []
  serviceType: ClusterIP
  # On sgx, the enclave memory (EPC) to reserve for each pod. The same goes for each `epc` of a role below.
  epc: 256Mi
  resources: {requests: {cpu: 50m, memory: 32Mi}}
  nodeSelector: {}
  tolerations: []

# The model servers.
servers:
  # The service's ID, which `cloister deploy` prints. No server starts until it is set.
  service: ""
  # Ignored if autoscaling is on.
  replicas: 3
  # Where the sealed models are. Set either `models`, a bucket's URL, or `volume`, a
  # Kubernetes volume source. A bucket is checked for new files every `sync`. On sgx, files that
  # are not in a subfolder are read without leaving the enclave.
  models: ""
  sync: 5s
  volume: {}
  # A bucket's URL for the audit log, if the owner deploys with --audit. See docs/audit.md.
  audit: ""
  # Each server's memory budget. `cloister plan` reports the minimum for a model.
  memory: 32MiB
  threads: 1
  # How many requests may wait. Further ones are refused with status 429.
  queue: 128
  serviceType: ClusterIP
  # Set this to the enclave's size, as given to `deploy/sgx.py build --size`.
  epc: 256Mi
  resources: {requests: {cpu: 500m, memory: 64Mi}}
  nodeSelector: {}
  tolerations: []

# The node monitor, which reports each node's EPC paging rate. See docs/balancing.md.
monitor:
  # The mainline Linux SGX driver does not count paging, so the monitor estimates it from the page
  # faults of the processes with these names. `loader` is Gramine.
  faultsOf: [loader]

# The controller, which drains servers whose nodes are paging.
controller:
  # The paging rate at which your latency objective breaks, in pages per second, as
  # `cloister fleet profile` measures it. No server is drained until it is set.
  breaksAt: null
  # A server is drained when its node's paging rate stays above this fraction of `breaksAt`.
  share: 0.7
  # How many healthy servers must always stay in rotation.
  minimum: 1
  # The names of processes whose enclaves should not count as foreign. This release's servers and
  # key service never do.
  own: [aesm_service]

autoscaling:
  # How the HorizontalPodAutoscaler gets the number of servers that are needed:
  #   none     it does not: autoscaling is off
  #   keda     from the Prometheus at the URL `prometheus`, through a KEDA ScaledObject
  #   adapter  from your own Prometheus adapter
  #   api      from the controller, as the custom metrics APIService. A cluster can have only one
  through: none
  prometheus: ""
  minReplicas: 2
  maxReplicas: 10
  # The average number of requests, waiting or running, that each server should have.
  targetLoad: 1
  # The autoscaler's stabilization window for scaling down.
  scaleDownSeconds: 300

# The function service. It starts if `publishers` or `users` is set.
functions:
  # Public keys, as `cloister job identity` prints them. Publishers may register functions, and
  # users may start them.
  publishers: []
  users: []
  # Required: the measurements of the `job` image.
  measurements: []
  # More TOML lines for the [enclave] table of each instance's policy, such as a minimum TCB level.
  policy: ""
  # Required: a Kubernetes volume source for the registry of functions.
  volume: {}
  # The memory budget of all running instances together.
  memory: 2GiB
  # How many instances can run at once. Each takes one port of the Service, from 9500 upwards.
  instances: 20
  serviceType: ClusterIP
  # These four apply to the pods of the instances.
  epc: 512Mi
  resources: {}
  nodeSelector: {}
  tolerations: []

training:
  # Attested training runs, by name. Each becomes a Job. Put the files from `cloister runs deploy`
  # and the sealed data in files/ on its volume. The run writes its checkpoint and results to state/.
  # In place of `volume`, `bucket` is a URL with the same layout. On tdx and snp, only that works.
  # `workers` must be the number that the run was deployed with. All of them mount the volume.
  # `peerTimeout` is the seconds for which one may be silent.
  #   fashion: {service: fashion@6d78…, volume: {persistentVolumeClaim: {claimName: fashion}}, memory: 93MiB, threads: 2}
  runs: {}
  epc: 256Mi
  resources: {requests: {cpu: 500m, memory: 128Mi}}
  nodeSelector: {}
  tolerations: []

# The service that downloads Intel's and AMD's certificates and revocation lists for the enclaves.
collateral:
  # The URL of one that runs elsewhere. If this is empty, the release starts its own.
  url: ""
  # Extra flags for the release's own `cloister collateral`.
  flags: []

# For the platform sgx, which needs Intel's device plugin.
sgx:
  nodeSelector: {intel.feature.node.kubernetes.io/sgx: "true"}
  # The IDs of the groups on the node that own /dev/sgx_enclave and AESM's socket.
  groups: []
  # The folder on the node that has AESM's socket.
  aesmd: /var/run/aesmd

# For the platforms tdx and snp, which need Confidential Containers.
confidentialVm:
  # By default, kata-qemu-tdx or kata-qemu-snp.
  runtimeClass: ""
  # The `init_data` that `deploy/coco.py` prints, for each role: keys, serve, train and job.
  initData: {}

# For the simulated platform.
simulated:
  # The measurement that each role pretends to have, as simulated:HEX. Use it to rehearse an upgrade.
  measurements: {}
  # If set, the servers on a node share an emulated EPC of this size.
  epc: ""
  # The folder on each node for the emulated EPC's file. User 65532 must be able to write to it.
  folder: /var/lib/cloister
