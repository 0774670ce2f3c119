use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cloister_vault::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

const CHUNK: usize = 64 << 10;

fn key() -> Key {
    Key::from_bytes([7; 32])
}

fn content(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i * 31 + i / 251 + len) as u8).collect()
}

fn seal(cipher: Cipher, lens: &[usize]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("x.sealed");
    let announced: Vec<u64> = lens.iter().map(|&len| len as u64).collect();
    let mut writer =
        Writer::create(&path, &key(), (Kind::Model, cipher), b"about", &announced).unwrap();
    for piece in lens.iter().flat_map(|&len| content(len)).collect::<Vec<_>>().chunks(50_001) {
        writer.write(piece).unwrap();
    }
    writer.finish().unwrap();
    (folder, path)
}

fn verify(path: &Path) -> Result<(), Error> {
    Reader::open(path, &key(), Kind::Model)?.0.verify(&mut vec![0; CHUNK])
}

fn damage(path: &Path, bytes: &[u8]) -> Damage {
    fs::write(path, bytes).unwrap();
    match verify(path) {
        Err(Error::Damaged { damage, .. }) => damage,
        other => panic!("expected damage, got {other:?}"),
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn sections_come_back_whole(
        cipher in prop::sample::select(&Cipher::ALL[..]),
        lens in prop::collection::vec(
            prop_oneof![0..3_usize, CHUNK - 1..CHUNK + 2, 0..3 * CHUNK, 4 * CHUNK..6 * CHUNK], 0..5),
    ) {
        let (_folder, path) = seal(cipher, &lens);
        let (reader, description) = Reader::open(&path, &key(), Kind::Model).unwrap();
        prop_assert_eq!(&description[..], b"about");
        prop_assert_eq!(reader.digest(), digest(&path).unwrap());
        for (section, &len) in lens.iter().enumerate() {
            for start in (0..=len).step_by(CHUNK) {
                let mut found = vec![0; len - start];
                reader.read(section, start as u64, &mut found).unwrap();
                prop_assert!(found == content(len)[start..]);
            }
        }
    }
}

#[test]
fn every_flipped_byte_and_every_truncation_is_damage() {
    for cipher in Cipher::ALL {
        let (_folder, path) = seal(cipher, &[40, 0, 9]);
        let good = fs::read(&path).unwrap();
        for position in 0..good.len() {
            for bit in [0x01, 0x80] {
                let mut bytes = good.clone();
                bytes[position] ^= bit;
                let found = damage(&path, &bytes);
                assert_eq!(found == Damage::Header, position < 96, "byte {position}: {found}");
            }
            assert!(matches!(damage(&path, &good[..position]), Damage::Truncated { .. }));
        }
        assert_eq!(damage(&path, &[&good[..], b"xy"].concat()), Damage::Extended(2));
    }
}

#[test]
fn chunks_are_bound_to_their_position_and_file() {
    for cipher in Cipher::ALL {
        let ((_a, path), (_b, twin)) = (seal(cipher, &[2 * CHUNK]), seal(cipher, &[2 * CHUNK]));
        assert_ne!(digest(&path).unwrap(), digest(&twin).unwrap());
        let (good, other) = (fs::read(&path).unwrap(), fs::read(&twin).unwrap());
        let (first, second) = (good.len() - 2 * (CHUNK + 16), good.len() - (CHUNK + 16));

        let swapped = [&good[..first], &good[second..], &good[first..second]].concat();
        assert_eq!(damage(&path, &swapped), Damage::Chunk { number: 1, offset: first as u64 });
        let spliced = [&good[..second], &other[second..]].concat();
        assert_eq!(damage(&path, &spliced), Damage::Chunk { number: 2, offset: second as u64 });
    }
}

#[test]
fn a_change_after_opening_is_caught_and_leaves_no_plaintext() {
    for cipher in Cipher::ALL {
        let (_folder, path) = seal(cipher, &[100]);
        let (reader, _) = Reader::open(&path, &key(), Kind::Model).unwrap();
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&path, &bytes).unwrap();
        let mut out = [1; 100];
        assert!(reader.read(0, 0, &mut out).unwrap_err().is_integrity());
        assert_eq!(out, [0; 100]);
        fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
        assert!(reader.read(0, 0, &mut out).unwrap_err().to_string().contains("truncated"));
    }
}

#[test]
fn the_wrong_key_kind_or_file_is_named() {
    let (folder, path) = seal(Cipher::default(), &[1]);
    let open = |path: &Path, key: Key, kind| Reader::open(path, &key, kind).err().unwrap();
    assert!(matches!(open(&path, Key::generate(), Kind::Model), Error::WrongKey { .. }));
    assert!(matches!(open(&path, key(), Kind::KeyService), Error::WrongKind { .. }));
    assert!(matches!(open(folder.path(), key(), Kind::Model), Error::Unsuitable { .. }));
    fs::write(&path, content(500)).unwrap();
    assert!(matches!(open(&path, key(), Kind::Model), Error::NotSealed { .. }));
}

#[test]
fn an_abandoned_writer_leaves_the_old_file_and_nothing_else() {
    let (folder, path) = seal(Cipher::default(), &[1]);
    let before = fs::read(&path).unwrap();
    drop(Writer::create(&path, &key(), (Kind::Model, Cipher::default()), b"", &[5]).unwrap());
    assert_eq!(fs::read(&path).unwrap(), before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_key_is_private_kept_and_never_overwritten() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("x.key");
    let (made, is_new) = KeyFile::Sealing.load_or_create(&path).unwrap();
    assert!(is_new);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(AtomicFile::save(&path, Access::Usual, b"other").is_err());
    assert!(KeyFile::Identity.load_or_create(&path).is_err());

    let line = fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
    let marked = format!("\u{feff}{line}");
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [line.as_bytes(), marked.as_bytes(), &wide] {
        fs::write(&path, saved).unwrap();
        let (loaded, is_new) = KeyFile::Sealing.load_or_create(&path).unwrap();
        assert!(!is_new && loaded.expose() == made.expose());
    }
}
