# A router, and two replicas of each half of a sharded index. It expects the image "spann", a claim
# "spann-index" whose root is the index, and a secret "spann-keys" with SPANN_API_KEY and
# SPANN_CLUSTER_KEY.
apiVersion: v1
kind: Service
metadata: {name: spann}
spec:
  selector: {app: spann-router}
  ports: [{port: 6333}]
---
apiVersion: v1
kind: Service
metadata: {name: spann-shards}
spec:
  clusterIP: None
  selector: {app: spann-shard}
  ports: [{port: 6333}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spann-router}
spec:
  replicas: 2
  selector: {matchLabels: {app: spann-router}}
  template:
    metadata: {labels: {app: spann-router}}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false  # they would set SPANN_PORT
      volumes:
        - {name: index, persistentVolumeClaim: {claimName: spann-index, readOnly: true}}
      containers:
        - name: spann
          image: spann
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          envFrom: [{secretRef: {name: spann-keys}}]
          readinessProbe: {httpGet: {path: /readyz, port: 6333}}
          livenessProbe: {httpGet: {path: /livez, port: 6333}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts: [{name: index, mountPath: /index, readOnly: true}]
          args:
            - serve
            - /index
            - --read-only
            - --shard-url=http://spann-part-1-0.spann-shards:6333
            - --shard-url=http://spann-part-1-1.spann-shards:6333
            - --shard-url=http://spann-part-2-0.spann-shards:6333
            - --shard-url=http://spann-part-2-1.spann-shards:6333
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spann-part-1}
spec:
  serviceName: spann-shards
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: spann-shard, part: "1"}}
  volumeClaimTemplates:
    - metadata: {name: ssd}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
  template:
    metadata: {labels: {app: spann-shard, part: "1"}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: spann-shard, part: "1"}}
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false  # they would set SPANN_PORT
      volumes:
        - {name: index, persistentVolumeClaim: {claimName: spann-index, readOnly: true}}
      containers:
        - name: spann
          image: spann
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          envFrom: [{secretRef: {name: spann-keys}}]
          readinessProbe: {httpGet: {path: /readyz, port: 6333}}
          livenessProbe: {httpGet: {path: /livez, port: 6333}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts:
            - {name: index, mountPath: /index, readOnly: true}
            - {name: ssd, mountPath: /data}
          args: [serve, /index, --read-only, --part=1/2, --copy-to=/data]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spann-part-2}
spec:
  serviceName: spann-shards
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: spann-shard, part: "2"}}
  volumeClaimTemplates:
    - metadata: {name: ssd}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
  template:
    metadata: {labels: {app: spann-shard, part: "2"}}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: spann-shard, part: "2"}}
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false  # they would set SPANN_PORT
      volumes:
        - {name: index, persistentVolumeClaim: {claimName: spann-index, readOnly: true}}
      containers:
        - name: spann
          image: spann
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          envFrom: [{secretRef: {name: spann-keys}}]
          readinessProbe: {httpGet: {path: /readyz, port: 6333}}
          livenessProbe: {httpGet: {path: /livez, port: 6333}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts:
            - {name: index, mountPath: /index, readOnly: true}
            - {name: ssd, mountPath: /data}
          args: [serve, /index, --read-only, --part=2/2, --copy-to=/data]
