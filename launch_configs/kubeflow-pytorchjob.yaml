# A PyTorchJob for Kubeflow's training operator. The operator sets PET_NNODES, PET_NODE_RANK and PET_MASTER_ADDR,
# from which both torchrun and supervise learn the node's rank. Make the secret first:
#   openssl rand -hex 32 | tr -d '\n' | kubectl create secret generic train --from-file=SUPERVISE_SECRET=/dev/stdin
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # The operator retries exit codes from 128 up, such as an eviction's 143. It takes 75 and 124 as final.
      restartPolicy: ExitCode
      template: &pod
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: pytorch
              image: train:latest
              command: [python, -m, supervise]
              args: [--max-restarts, "3", --checkpoint-dir, /data/checkpoints, --resume-arg, "--resume {checkpoint}",
                     --run-dir, /data/supervise-runs/train, "--", torchrun, train.py]
              env:
                - {name: SUPERVISE_TERMINATION_GRACE, value: 120s}
                - name: SUPERVISE_SECRET
                  valueFrom: {secretKeyRef: {name: train, key: SUPERVISE_SECRET}}
              resources:
                limits: {nvidia.com/gpu: 8}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                - {name: data, mountPath: /data}
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
            - {name: data, persistentVolumeClaim: {claimName: data}}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template: *pod
