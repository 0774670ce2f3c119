use std::io;
use std::path::Path;

use crate::{Error, ErrorKind};

#[test]
fn exit_codes_are_the_documented_ones() {
    use ErrorKind::{Attestation, Budget, Input, Integrity, Network, Overloaded, System};
    let kinds = [System, Network, Overloaded, Input, Attestation, Integrity, Budget];
    assert_eq!(kinds.map(ErrorKind::exit_code), [1, 1, 1, 2, 3, 3, 4]);
}

#[test]
fn a_wrong_path_is_bad_input_and_a_full_disk_is_not() {
    let kind = |cause: io::ErrorKind| {
        Error::from(cloister_vault::Error::io("write", Path::new("x"))(cause.into())).kind
    };
    assert_eq!(kind(io::ErrorKind::NotFound), ErrorKind::Input);
    assert_eq!(kind(io::ErrorKind::StorageFull), ErrorKind::System);
}

#[test]
fn context_comes_first_and_keeps_the_kind() {
    let error = Error::new(ErrorKind::Budget, "too large").context("model");
    assert_eq!((error.kind, &error.to_string()[..]), (ErrorKind::Budget, "model: too large"));
}
