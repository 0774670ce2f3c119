//! Sealed files that are read through a shared mapping, as under Gramine.

#![cfg(target_arch = "x86_64")]

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cloister_attest::Platform;
use cloister_mocks::{Guest, Vendors};
use cloister_platform::mapped::MappedFolder;
use cloister_vault::{
    Blob, BlobStore, CHUNK_LEN, Cipher, Damage, Error, FolderStore, Key, Kind, Reader, Writer,
    cancel,
};
use tempfile::TempDir;

const LEN: usize = 9 * CHUNK_LEN + 1001;

fn store(mounted: &TempDir, shared: &TempDir) -> MappedFolder {
    MappedFolder {
        files: FolderStore(vec![mounted.path().into()]),
        mounted: mounted.path().into(),
        shared: shared.path().into(),
    }
}

fn content(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 31 + at / 251 + 1) as u8).collect()
}

fn key() -> Key {
    Key::from_bytes([7; 32])
}

fn seal(path: &Path, len: usize) {
    let spec = (Kind::Model, Cipher::Aegis128L);
    let mut writer = Writer::create(path, &key(), spec, b"odd", &[len as u64]).unwrap();
    writer.write(&content(len)).unwrap();
    writer.finish().unwrap();
}

fn open(store: &dyn BlobStore, path: &Path) -> Result<Reader, Error> {
    Ok(Reader::of(store.open(path)?, path, &key(), Kind::Model)?.0)
}

fn weights(reader: &Reader) -> Result<Vec<u8>, Error> {
    let mut out = vec![0; reader.section_lens().sum::<u64>() as usize];
    reader.read(0, 0, &mut out).map(|()| out)
}

/// Reads into two parts, and checks that nothing after the bytes read is written.
fn read(blob: &dyn Blob, offset: u64, first: usize, second: usize) -> Vec<u8> {
    let mut out = vec![0xee; first + second + 8];
    let (one, other) = out[..first + second].split_at_mut(first);
    let count = blob.read_at(offset, &mut [IoSliceMut::new(one), IoSliceMut::new(other)]).unwrap();
    assert!(out.drain(count..).all(|byte| byte == 0xee));
    out
}

#[test]
fn every_alignment_is_copied_from_the_mapping_up_to_its_end() {
    let (mounted, shared) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for len in [0, 1, 7, 8, 29, 4095, 4096, 4097] {
        // The two mounts differ, to show which one is read.
        let (path, bytes) = (mounted.path().join("x"), content(len));
        fs::write(&path, vec![0; len]).unwrap();
        fs::write(shared.path().join("x"), &bytes).unwrap();
        let blob = store(&mounted, &shared).open(&path).unwrap();
        assert_eq!(blob.status().unwrap().len, len as u64);
        for offset in len.saturating_sub(40)..len + 9 {
            for (first, second) in (0..26).flat_map(|first| [(first, 0), (first, 16)]) {
                let wanted = &bytes[offset.min(len)..(offset + first + second).min(len)];
                assert_eq!(read(&*blob, offset as u64, first, second), wanted);
            }
        }
        assert!(read(&*blob, 1 << 40, 8, 8).is_empty());
        assert!(blob.read_at(u64::MAX, &mut [IoSliceMut::new(&mut [0; 8])]).is_err());
    }
}

#[test]
fn a_file_that_the_shared_mount_lacks_is_read_without_a_mapping() {
    let (mounted, shared) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    fs::create_dir(mounted.path().join("below")).unwrap();
    seal(&mounted.path().join("absent.sealed"), LEN);
    seal(&mounted.path().join("below/x.sealed"), LEN);
    seal(&shared.path().join("x.sealed"), 10);
    let store = store(&mounted, &shared);
    let paths = store.list().unwrap();
    assert_eq!(paths.len(), 2);
    for path in paths {
        assert_eq!(weights(&open(&store, &path).unwrap()).unwrap(), content(LEN));
    }
}

#[test]
fn a_changed_file_gives_the_errors_of_an_ordinary_one() {
    let folder = TempDir::new().unwrap();
    let (store, path) = (store(&folder, &folder), folder.path().join("x.sealed"));
    let changes: [fn(&File, u64); 5] = [
        |file, len| file.write_all_at(&[0; 32], len / 2).unwrap(),
        |file, len| file.set_len(len + 5000).unwrap(),
        |file, len| file.set_len(len - 1).unwrap(),
        |file, _| file.set_len(5000).unwrap(),
        |file, _| file.set_len(0).unwrap(),
    ];
    for change in changes {
        seal(&path, LEN);
        let stores: [&dyn BlobStore; 2] = [&store, &store.files];
        let readers = stores.map(|store| open(store, &path).unwrap());
        assert_eq!(weights(&readers[0]).unwrap(), content(LEN));
        let file = File::options().write(true).open(&path).unwrap();
        change(&file, file.metadata().unwrap().len());
        // As the engine does, each run starts by asking for the status.
        let [mapped, ordinary] = readers.map(|reader| {
            let (len, read) = (reader.status().unwrap().len, weights(&reader).err());
            let error = reader.verify(&mut vec![0; CHUNK_LEN]).unwrap_err();
            assert!(matches!(
                error,
                Error::Damaged {
                    damage: Damage::Chunk { .. } | Damage::Extended(_) | Damage::Truncated { .. },
                    ..
                }
            ));
            (len, read.map(|error| error.to_string()), error.to_string())
        });
        assert_eq!(mapped, ordinary);
        let [mapped, ordinary] = stores.map(|it| open(it, &path).err().map(|it| it.to_string()));
        assert_eq!(mapped, ordinary);
    }
}

#[test]
fn a_replaced_file_has_another_status_and_the_old_one_stays_readable() {
    let folder = TempDir::new().unwrap();
    let (store, path) = (store(&folder, &folder), folder.path().join("x.sealed"));
    seal(&path, LEN);
    let old = open(&store, &path).unwrap();
    let status = old.status().unwrap();
    assert_eq!(store.open(&path).unwrap().status().unwrap(), status);
    for len in [LEN, 10, 2 * LEN] {
        fs::remove_file(&path).unwrap();
        seal(&path, len);
        let new = open(&store, &path).unwrap();
        assert_ne!(new.status().unwrap(), status);
        assert_eq!(weights(&new).unwrap(), content(len));
    }
    assert_eq!(weights(&old).unwrap(), content(LEN));

    let token = cancel::Token::default();
    token.cancel();
    token.bind_thread();
    assert!(weights(&old).unwrap_err().to_string().contains("cancelled"));
}

#[tokio::test]
async fn only_sgx_reads_a_folder_in_its_own_way() {
    let (vendors, folder) = (Vendors::start().await, TempDir::new().unwrap());
    let path = folder.path().join("x.sealed");
    seal(&path, LEN);
    let usual = File::open(&path).unwrap().status().unwrap();
    for platform in [Platform::Sgx, Platform::Tdx] {
        let store = vendors.enclave(platform, Guest::default()).folder(folder.path().into());
        let reader = open(&*store, &path).unwrap();
        assert_eq!(weights(&reader).unwrap(), content(LEN));
        assert_eq!(reader.status().unwrap() == usual, platform == Platform::Tdx);
    }
}
