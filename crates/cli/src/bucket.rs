//! S3 buckets, with credentials from the environment.

use std::env;
use std::path::{Path, PathBuf};

use cloister_fleet::sync::BucketSync;
use cloister_owner::Error;
use cloister_platform::S3Settings;
use cloister_protocol::Error as KeysError;

/// Copies the sealed files under `url` to `folder`.
pub fn follower(url: &str, folder: PathBuf) -> Result<BucketSync, Error> {
    if !url.starts_with("s3://") {
        return Err(Error::input(format!("{url} is not like s3://bucket/prefix")));
    }
    Ok(BucketSync::new(url, s3_from_env()?, folder)?)
}

/// Reads the same variables as AWS's own tools.
pub fn s3_from_env() -> Result<S3Settings, KeysError> {
    let first = |names: &[&str]| {
        names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let required = |name| {
        first(&[name])
            .ok_or_else(|| KeysError::Invalid(format!("an S3 store needs {name} to be set")))
    };
    let (access_key_id, secret_access_key) =
        (required("AWS_ACCESS_KEY_ID")?, required("AWS_SECRET_ACCESS_KEY")?);
    let region = first(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let endpoint = first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    let endpoint =
        endpoint.or(region.as_ref().map(|region| format!("https://s3.{region}.amazonaws.com")));
    let endpoint = endpoint.map_or_else(|| required("AWS_ENDPOINT_URL or AWS_REGION"), Ok)?;
    // A store with a certificate of its own. The public authorities are built in.
    let ca = first(&["AWS_CA_BUNDLE"]).filter(|_| !endpoint.starts_with("http://"));
    let ca = ca
        .map(|path| cloister_text::read_text(Path::new(&path), 4 << 20, "a file of certificates"))
        .transpose()?;
    Ok(S3Settings {
        endpoint,
        region,
        access_key_id,
        secret_access_key,
        session_token: first(&["AWS_SESSION_TOKEN"]),
        ca,
    })
}
