# Put your own bucket here. Credentials, and AWS_ENDPOINT_URL for a server of your own,
# come from the environment as for any AWS client.
paths: s3://rollouts/pendulum/*.json
format: json
parallelism: 8
# For a public bucket:
# storage_options: {anon: true}
