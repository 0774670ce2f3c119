//! Who may call a service. Only digests are listed, so the list can be public.

use cloister_net::Fingerprint;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Deployment, Owner, OwnerKey};

/// Whether a service is public or private.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Callers {
    /// The service is public: no credential is needed.
    Anyone,
    /// The service is private. These are the fingerprints of the owners' own tokens, in hex.
    /// Invited clients may call too.
    Tokens(Vec<String>),
}

/// A client that an owner has invited to a private service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InvitedClient {
    /// The owner's name for the client, by which it is revoked.
    pub name: String,
    /// What the client must present.
    pub credential: Credential,
}

/// The fingerprint of what a caller presents to be let in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    /// A bearer token.
    Token(Fingerprint),
    /// A TLS client certificate whose key the caller has proved to hold.
    Certificate(Fingerprint),
}

/// Who has made a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallerId {
    /// The owner or the backup owner.
    Owner,
    /// The invited client of this name.
    Client(String),
    /// Someone without a credential that the service knows.
    Anonymous,
}

impl CallerId {
    /// `owner`, `client` or `anonymous`.
    pub fn role(&self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Client(_) => "client",
            Self::Anonymous => "anonymous",
        }
    }

    /// A client's name, and for others their role.
    pub fn name(&self) -> &str {
        if let Self::Client(name) = self { name } else { self.role() }
    }
}

impl Credential {
    /// The digest of the token or the certificate.
    pub fn fingerprint(self) -> Fingerprint {
        let (Self::Token(fingerprint) | Self::Certificate(fingerprint)) = self;
        fingerprint
    }
}

impl Deployment {
    /// Who a caller with the `shown` credentials is, or `None` if they may not call. Only digests
    /// are compared, so the timing reveals nothing about a token.
    pub fn identify(&self, shown: impl IntoIterator<Item = Credential>) -> Option<CallerId> {
        let known = shown.into_iter().find_map(|credential| match (&self.callers, credential) {
            (Callers::Tokens(owners), Credential::Token(token))
                if owners.contains(&token.to_string()) =>
            {
                Some(CallerId::Owner)
            }
            _ => (self.clients.iter().find(|client| client.credential == credential))
                .map(|client| CallerId::Client(client.name.clone())),
        });
        known.or((self.callers == Callers::Anyone).then_some(CallerId::Anonymous))
    }

    /// The bearer token with which `owner` calls the service.
    pub fn owner_token(&self, owner: &Owner) -> Zeroizing<String> {
        let salt = self.token_salts.get(&owner.public_key());
        owner.salted_token(&self.service, salt.map(|salt| &**salt))
    }

    /// Lets `owner` call the service with their current token.
    pub fn admit_owner(&mut self, owner: &Owner) {
        let token = self.owner_fingerprint(owner);
        if let Callers::Tokens(tokens) = &mut self.callers
            && !tokens.contains(&token)
        {
            tokens.push(token);
        }
    }

    /// Revokes the current token of `owner`, and no one else's.
    pub fn replace_token(&mut self, owner: &Owner) {
        let token = self.owner_fingerprint(owner);
        if let Callers::Tokens(tokens) = &mut self.callers {
            tokens.retain(|listed| *listed != token);
        }
        self.salt_token(owner.public_key());
    }

    /// Makes the next token of that owner one that they have never had.
    pub fn salt_token(&mut self, key: OwnerKey) {
        let owners: Vec<_> = self.owners().collect();
        self.token_salts.insert(key, cloister_vault::random().into());
        self.token_salts.retain(|key, _| owners.contains(key));
    }

    fn owner_fingerprint(&self, owner: &Owner) -> String {
        Fingerprint::of(self.owner_token(owner).as_bytes()).to_string()
    }

    /// Whether any invited client uses a certificate, so that servers must ask for one.
    pub fn takes_certificates(&self) -> bool {
        self.clients.iter().any(|client| matches!(client.credential, Credential::Certificate(_)))
    }
}
