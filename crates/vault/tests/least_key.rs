//! What the key of one file, and that of one run, can open.

use std::path::Path;

use cloister_vault::{Cipher, Error, Key, Kind, Reader, RunId, Writer};

fn seal(key: &Key, cipher: Cipher) -> Vec<u8> {
    let form = (Kind::File, cipher).into();
    Writer::start(Vec::new(), Path::new("f"), key, form, b"secret", &[]).unwrap().into_sink()
}

fn open(file: &[u8], key: &Key) -> Result<Reader, Error> {
    let (reader, description) = Reader::of(Box::new(file.to_vec()), "f".as_ref(), key, Kind::File)?;
    assert_eq!(&description[..], b"secret");
    Ok(reader)
}

#[track_caller]
fn assert_wrong(file: &[u8], key: &Key) {
    assert!(matches!(open(file, key), Err(Error::WrongKey { .. })));
}

#[test]
fn a_files_key_opens_no_other_file_under_the_same_key() {
    let key = Key::generate();
    for cipher in Cipher::ALL {
        for sealer in [key.clone(), key.for_run(RunId([1; 12]))] {
            let (first, second) = (seal(&sealer, cipher), seal(&sealer, cipher));
            let own = open(&first, &key).unwrap().file_key();
            let again = open(&first, own.as_key()).unwrap().file_key();
            assert_eq!(again.as_key().expose(), own.as_key().expose());
            assert_wrong(&second, own.as_key());
        }
    }
}

#[test]
fn a_runs_key_opens_only_that_runs_results() {
    let (key, runs) = (Key::generate(), [RunId([1; 12]), RunId([2; 12])]);
    let [own, other] = runs.map(|run| key.for_run(run));
    let result = seal(&Key::of_run(*own.expose(), runs[0]), Cipher::default());
    for opener in [&key, &own] {
        assert_eq!(open(&result, opener).unwrap().run(), Some(runs[0]));
    }
    assert_wrong(&result, &other);
    assert_wrong(&seal(&key, Cipher::default()), &own);
    // One run cannot seal in another's name.
    assert_wrong(&seal(&Key::of_run(*own.expose(), runs[1]), Cipher::default()), &key);
}
