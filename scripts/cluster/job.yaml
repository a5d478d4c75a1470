# One seed per index. Set the image, the claim and the overrides, then: kubectl apply -f scripts/cluster/job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: graphher
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  backoffLimitPerIndex: 3 # a seed that fails does not stop the others
  podFailurePolicy:
    rules:
      - action: Ignore # an evicted pod has saved, and the next one continues its run
        onPodConditions:
          - type: DisruptionTarget
      - action: FailIndex # a refusal would only repeat, but it may concern this seed alone
        onExitCodes: {containerName: train, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to save
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
      containers:
        - name: train
          image: graphher:0.2.0
          args:
            - train
            - env=fetch_push
            - buffer=her
            - seed=$(SEED)
            - run_dir=/runs/fetch_push/seed$(SEED)
          env:
            - name: SEED
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WANDB_API_KEY
              valueFrom:
                secretKeyRef: {name: wandb, key: api-key, optional: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: graphher-runs # ReadWriteMany, if the pods may land on several nodes
