# Two pods with 8 GPUs and RDMA each. The image is built by the Dockerfile. Before applying this,
# make the volume claim "training", with the model and the data, and the job's secret:
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 16)"
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6 # a failure ends both pods; the new ones resume from the checkpoint
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # more than --shutdown-timeout
      containers:
        - name: train
          image: ddlaunch:latest
          args: [ddtrain, --model, model, --data, chats.jsonl, --out, run1]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: DDLAUNCH_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/rdma_shared_device_a: 1 # the name that your RDMA device plugin gives
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA locks memory
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: work, mountPath: /work}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: work
          persistentVolumeClaim: {claimName: training}
