//! Inviting and revoking clients.

use std::fs;
use std::io::Write;
use std::path::Path;

use cloister_client::{TOKEN_FILE, Trust};
use cloister_net::{Fingerprint, from_pem, has_usable_key};
use cloister_protocol::{Credential, Deployment, InvitedClient, ServiceDescription, ServiceId};
use cloister_text::decode_text;
use cloister_vault::{Access, AtomicFile, Error as VaultError, Key, KeyFile, read_bytes};

use super::{ChangeOptions, OwnerClient};
use crate::Error;

const HEADING: &str = "Whom to trust, from the service's owner. This file holds no secret.";
const MAX_CERTIFICATE_BYTES: usize = 1 << 20;

/// A client to invite.
pub struct Invitation<'a> {
    /// The name by which the client can be revoked.
    pub client: &'a str,
    /// Where to write the client's trust file and token.
    pub folder: &'a Path,
    /// The client's TLS certificate, to use instead of a token.
    pub certificate: Option<&'a Path>,
}

impl OwnerClient {
    /// Adds a client to a service, and writes the folder to give to that client.
    pub async fn invite(
        &self,
        id: &ServiceId,
        invitation: Invitation<'_>,
    ) -> Result<ServiceDescription, Error> {
        let folder = invitation.folder;
        let certificate = invitation.certificate.map(certificate).transpose()?;
        if let Some(taken) = ["trust.toml", TOKEN_FILE]
            .map(|name| folder.join(name))
            .iter()
            .find(|path| path.exists())
        {
            return Err(Error::input(format!(
                "{} exists; remove it, or name another folder with -o",
                taken.display()
            )));
        }
        let is_new = !folder.exists();
        fs::create_dir_all(folder).map_err(VaultError::io("create", folder))?;
        let invited = self.invite_into(id, &invitation, certificate).await;
        if invited.is_err() && is_new {
            let _ = fs::remove_dir(folder);
        }
        invited
    }

    /// Removes a client from a service.
    pub async fn revoke(&self, id: &ServiceId, client: &str) -> Result<ServiceDescription, Error> {
        let mut was_listed = false;
        let edit = |next: &mut Deployment| {
            was_listed |= next.clients.extract_if(.., |listed| listed.name == client).count() > 0;
            was_listed.then_some(()).ok_or_else(|| {
                Error::input(format!(
                    "{:?} has no client {client:?}; `cloister services show` lists them",
                    id.name()
                ))
            })
        };
        self.change(id, ChangeOptions::default(), edit).await
    }

    async fn invite_into(
        &self,
        id: &ServiceId,
        invitation: &Invitation<'_>,
        certificate: Option<Fingerprint>,
    ) -> Result<ServiceDescription, Error> {
        // Written first, so that a folder that takes no files stops the invitation.
        let (token, path) =
            (KeyFile::Token.line(&Key::generate()), invitation.folder.join(TOKEN_FILE));
        let mut file = AtomicFile::create(&path, Access::Owner)?;
        writeln!(file, "{}", *token).map_err(VaultError::io("write", &path))?;
        let credential = certificate
            .map_or(Credential::Token(Fingerprint::of(token.as_bytes())), Credential::Certificate);
        let client = InvitedClient { name: invitation.client.into(), credential };

        let edit = |next: &mut Deployment| {
            match next
                .clients
                .iter()
                .find(|old| old.name == client.name || old.credential == credential)
            {
                None => next.clients.push(client.clone()),
                Some(old) if *old == client => {}
                Some(old) => {
                    return Err(Error::input(format!(
                        "client {:?} has that name or certificate already; revoke it first",
                        old.name
                    )));
                }
            }
            Ok(())
        };
        let invited = self.change(id, ChangeOptions::default(), edit).await?;
        if certificate.is_none() {
            file.commit()?;
        }
        let (services, versions) =
            (vec![id.clone()], [(id.clone(), invited.deployment.version)].into());
        let path = invitation.folder.join("trust.toml");
        let theirs = Trust { path, services, versions, ..self.trust.clone() };
        theirs.save(HEADING)?;
        // A version alone would not tell the client who is no longer an owner.
        self.trust.seen(id)?.iter().try_for_each(|seen| theirs.remember(seen))?;
        Ok(invited)
    }
}

fn certificate(path: &Path) -> Result<Fingerprint, Error> {
    let bytes = read_bytes(path, MAX_CERTIFICATE_BYTES, "a certificate")?;
    let der = from_pem(decode_text(&bytes).as_deref().map_or(&bytes, str::as_bytes))
        .ok_or_else(|| VaultError::unsuitable(path, "has no certificate in PEM or DER"))?;
    if !has_usable_key(&der) {
        let problem = "has a key that servers cannot check; use P-256, P-384, Ed25519, or plain RSA of 2048 bits or more";
        return Err(VaultError::unsuitable(path, problem).into());
    }
    Ok(Fingerprint::of(&der))
}
