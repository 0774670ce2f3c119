//! S3-compatible storage with conditional writes. The credentials are always given, so no
//! metadata service is ever asked for any.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloister_net::{Network, http_url};
use cloister_platform::S3Settings;
use cloister_protocol::Error;
use cloister_vault::random;
use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path;
use object_store::{
    ClientOptions, Error as S3Error, GetOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    UpdateVersion,
};

use super::{Backoff, Condition, Fetched, Storage, Tag};

/// The objects under one prefix of an S3 bucket.
pub struct Bucket {
    /// The S3 client.
    pub store: AmazonS3,
    name: String,
    /// The path within the bucket that all names are below.
    pub prefix: Path,
}

#[derive(Clone)]
struct Transport(Arc<cloister_net::HttpClient>);

impl Bucket {
    /// Opens the key service's store, and checks that it honours conditional writes.
    pub(super) async fn open(
        location: &str,
        settings: S3Settings,
        network: &Network,
    ) -> Result<Self, Error> {
        let bucket = Self::new(location, settings, network, Duration::from_secs(5))?;
        bucket.check_conditions().await.map(|()| bucket)
    }

    /// Makes a client, without sending anything. `location` is `bucket/prefix`, and `time_limit`
    /// applies to each request.
    pub fn new(
        location: &str,
        settings: S3Settings,
        network: &Network,
        time_limit: Duration,
    ) -> Result<Self, Error> {
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        let is_plain = |text: &str, others: &str| {
            !text.is_empty()
                && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let prefix = Path::parse(prefix).ok().filter(|_| is_plain(name, "-._"));
        let prefix = prefix.ok_or_else(|| {
            Error::Invalid(format!("s3://{location} is not like s3://bucket/prefix"))
        })?;
        let region = settings.region.as_deref().unwrap_or("us-east-1");
        // These go into headers, where the library would panic at other characters.
        let mut words =
            [region, &settings.access_key_id].into_iter().chain(settings.session_token.as_deref());
        if !words.all(|word| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Invalid(
                "S3's region, access key and token must be single words".into(),
            ));
        }

        let mut web = cloister_net::HttpClient::new(network.clone(), settings.ca.as_deref())?;
        web.time_limit = time_limit;
        let mut builder = AmazonS3Builder::new()
            .with_endpoint(http_url(&settings.endpoint, "")?.to_string().trim_end_matches('/'))
            .with_allow_http(true)
            .with_bucket_name(name)
            .with_region(region)
            .with_access_key_id(&settings.access_key_id)
            .with_secret_access_key(&settings.secret_access_key)
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_http_connector(Transport(Arc::new(web)));
        if let Some(token) = &settings.session_token {
            builder = builder.with_token(token);
        }
        let store = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Self { store, name: name.into(), prefix })
    }

    /// Some stores accept a condition and ignore it, which would lose writes without a sign.
    async fn check_conditions(&self) -> Result<(), Error> {
        let (name, storage) =
            (format!("probe-{}", hex::encode(random::<8>())), self as &dyn Storage);
        storage.write(&name, b"probe").await?;
        let mut is_honoured = true;
        for condition in [Condition::Absent, Condition::Still(Tag(format!("\"{:032}\"", 0)))] {
            let put = || self.put(&name, b"again", condition.clone());
            is_honoured &= Backoff::new().retry(put).await?.is_none();
        }
        storage.discard(&name).await;
        is_honoured.then_some(()).ok_or_else(|| {
            Error::Invalid(format!(
                "{} ignores If-Match or If-None-Match; use a store with conditional writes",
                self.place("")
            ))
        })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.clone().join(name)
    }

    /// Turns an error of the S3 client into one that says what to do.
    pub fn failure(&self, error: S3Error) -> Error {
        let place = self.place("");
        match error {
            S3Error::PermissionDenied { .. } | S3Error::Unauthenticated { .. } => {
                Error::Invalid(format!(
                    "{place} refuses the credentials; they must be right, and allow get, put, delete and list"
                ))
            }
            S3Error::NotFound { .. } => {
                Error::Invalid(format!("there is no bucket {}; create it", self.name))
            }
            other => Error::Network(format!("{place} failed; check the endpoint: {other}")),
        }
    }

    fn tag(&self, tag: Option<String>) -> Result<Tag, Error> {
        let tag = tag.filter(|tag| tag.bytes().all(|byte| byte.is_ascii_graphic()));
        tag.map(Tag).ok_or_else(|| Error::Invalid(format!("{} gives no ETag", self.place(""))))
    }
}

#[async_trait]
impl Storage for Bucket {
    fn place(&self, name: &str) -> String {
        let parts =
            [&self.name, self.prefix.as_ref(), name].into_iter().filter(|part| !part.is_empty());
        format!("s3://{}", parts.collect::<Vec<_>>().join("/"))
    }

    async fn get(&self, name: &str, known: Option<&Tag>) -> Result<Fetched, Error> {
        let options =
            GetOptions { if_none_match: known.map(|tag| tag.0.clone()), ..GetOptions::default() };
        match self.store.get_opts(&self.path(name), options).await {
            Ok(found) => {
                let tag = self.tag(found.meta.e_tag.clone())?;
                Ok(Fetched::Found(
                    found.bytes().await.map_err(|error| self.failure(error))?.into(),
                    tag,
                ))
            }
            Err(S3Error::NotFound { .. }) => Ok(Fetched::Missing),
            Err(S3Error::NotModified { .. }) => Ok(Fetched::Unchanged),
            Err(error) => Err(self.failure(error)),
        }
    }

    async fn put(
        &self,
        name: &str,
        bytes: &[u8],
        condition: Condition,
    ) -> Result<Option<Tag>, Error> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Still(tag) => {
                PutMode::Update(UpdateVersion { e_tag: Some(tag.0), version: None })
            }
        };
        let is_conditional = mode != PutMode::Overwrite;
        match self.store.put_opts(&self.path(name), bytes.to_vec().into(), mode.into()).await {
            Ok(written) => self.tag(written.e_tag).map(Some),
            Err(S3Error::AlreadyExists { .. } | S3Error::Precondition { .. }) if is_conditional => {
                Ok(None)
            }
            Err(error) => Err(self.failure(error)),
        }
    }

    async fn delete(&self, name: &str) -> Result<(), Error> {
        match self.store.delete(&self.path(name)).await {
            Ok(()) | Err(S3Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failure(error)),
        }
    }

    async fn list(&self) -> Result<Vec<String>, Error> {
        let listed = self.store.list_with_delimiter(Some(&self.prefix)).await;
        let objects = listed.map_err(|error| self.failure(error))?.objects;
        Ok(objects
            .iter()
            .filter_map(|object| object.location.filename().map(String::from))
            .collect())
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Transport")
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let request = hyper::Request::from_parts(head, body.collect().await?.to_bytes());
        let answer = self.0.send(request).await;
        Ok(answer.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?.map(Into::into))
    }
}
