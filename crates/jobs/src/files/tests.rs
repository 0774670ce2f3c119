//! Compares the tree with a simple model: a map of byte vectors.

use std::collections::BTreeMap;

use cloister_protocol::job::BLOCK;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Account, Errno, NodeData, Quota, Tree};

const PROGRAMS: Account = Account(1);
const QUOTA: Quota = Quota { blocks: 12, entries: 3 };

#[derive(Clone, Debug)]
enum Action {
    Write(usize, usize, u8),
    Resize(usize),
    Remove,
    Commit,
    RollBack,
}

fn actions() -> impl Strategy<Value = Vec<(char, Action)>> {
    let len = || prop_oneof![0..5 * BLOCK, (0..5_usize).prop_map(|blocks| blocks * BLOCK)];
    let action = prop_oneof![
        5 => (len(), len(), 1..=255_u8).prop_map(|(offset, len, byte)| Action::Write(offset, len, byte)),
        3 => len().prop_map(Action::Resize),
        1 => Just(Action::Remove),
        1 => Just(Action::Commit),
        1 => Just(Action::RollBack),
    ];
    prop::collection::vec((prop::char::range('a', 'd'), action), 0..60)
}

fn contents(tree: &Tree) -> BTreeMap<String, Vec<u8>> {
    let read = |(_, name, id): (_, &str, _)| {
        let mut bytes = vec![0xee; 11 * BLOCK];
        let len = tree.read(id, 0, &mut bytes).unwrap();
        (name.to_owned(), bytes[..len].to_vec())
    };
    tree.folder(Tree::ROOT).unwrap().entries(0).map(read).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

    #[test]
    fn files_keep_their_bytes_and_their_room(actions in actions()) {
        let mut tree = Tree::new(vec![Quota { blocks: 0, entries: 1 }, QUOTA]).unwrap();
        let (mut model, mut committed) = (BTreeMap::<String, Vec<u8>>::new(), BTreeMap::new());
        tree.begin();
        for (name, action) in actions {
            let name = name.to_string();
            let found = tree.find(&format!("/{name}"));
            let Ok(id) = found.map_or_else(|| tree.create(Tree::ROOT, &name, NodeData::file(), PROGRAMS), Ok) else {
                prop_assert_eq!(model.len(), QUOTA.entries);
                continue;
            };
            let bytes = model.entry(name.clone()).or_default();
            let done = match action {
                Action::Write(offset, len, byte) => tree.write(id, offset as u64, &vec![byte; len]).map(|()| {
                    if len > 0 {
                        bytes.resize(bytes.len().max(offset + len), 0);
                        bytes[offset..][..len].fill(byte);
                    }
                }),
                Action::Resize(len) => tree.resize(id, len as u64).map(|()| bytes.resize(len, 0)),
                Action::Remove => {
                    tree.unlink(Tree::ROOT, &name);
                    model.remove(&name).map(drop).ok_or(Errno::NotFound)
                }
                Action::Commit | Action::RollBack => {
                    if matches!(action, Action::Commit) {
                        tree.commit();
                        committed.clone_from(&model);
                    } else {
                        tree.roll_back();
                        model.clone_from(&committed);
                    }
                    tree.begin();
                    Ok(())
                }
            };
            prop_assert!(matches!(done, Ok(()) | Err(Errno::NoSpace)));
            prop_assert!(contents(&tree) == model);
            let blocks = QUOTA.blocks - model.values().map(|bytes| bytes.len().div_ceil(BLOCK)).sum::<usize>();
            prop_assert_eq!(tree.quota(PROGRAMS), Quota { blocks, entries: QUOTA.entries - model.len() });
        }
    }
}
