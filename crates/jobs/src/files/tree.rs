//! Files, folders and links, and the quota that each is charged to. No permission is checked here.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use cloister_protocol::job::BLOCK;
use cloister_protocol::job::policy::{MAX_PATH_BYTES, Sha256};

use super::Errno;
use super::blocks::{Blocks, Content};

pub struct Tree {
    metadata: Metadata,
    /// A snapshot from the start of the open transaction, for rollback.
    saved: Option<Metadata>,
    blocks: Blocks,
}

#[derive(Clone)]
struct Metadata {
    nodes: Vec<Option<Node>>,
    free_ids: Vec<NodeId>,
    /// What is left of each account's quota.
    quota: Vec<Quota>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub usize);

/// Whose quota a node is charged to: the system's, a party's or a storage group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account(pub usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    pub blocks: usize,
    /// Each node takes one entry, and so does each further hard link to it.
    pub entries: usize,
}

/// An inode.
#[derive(Clone)]
pub struct Node {
    pub body: NodeData,
    /// The POSIX `atime`, `mtime` and `ctime`.
    pub times: [u64; 3],
    /// The number of hard links.
    pub links: u32,
    /// The number of descriptors and uploads that refer to the node. It is freed when it has
    /// neither links nor references.
    references: u32,
    pub account: Account,
    /// Whether programs are unable to change, move or remove the node.
    pub is_immutable: bool,
    /// The content's digest, if a party uploaded the file.
    pub digest: Option<Sha256>,
}

#[derive(Clone)]
pub enum NodeData {
    File(Content),
    Folder(Folder),
    Link(Arc<str>),
}

#[derive(Clone, Default)]
pub struct Folder {
    /// The parent folder, and this folder's name in it.
    location: Option<(NodeId, Arc<str>)>,
    entries: BTreeMap<Arc<str>, u64>,
    /// The entries by sequence number, which stays the same while other entries come and go.
    order: BTreeMap<u64, (Arc<str>, NodeId)>,
    next_number: u64,
}

impl Account {
    /// The account of the folders that the policy names, and of the programs' records.
    pub const SYSTEM: Self = Self(0);
}

impl NodeData {
    pub fn file() -> Self {
        Self::File(Content::default())
    }

    pub fn folder() -> Self {
        Self::Folder(Folder::default())
    }
}

impl Node {
    pub fn is_folder(&self) -> bool {
        matches!(self.body, NodeData::Folder(_))
    }

    pub fn len(&self) -> u64 {
        match &self.body {
            NodeData::File(content) => content.len(),
            NodeData::Link(target) => target.len() as u64,
            NodeData::Folder(_) => 0,
        }
    }
}

impl Folder {
    pub fn get(&self, name: &str) -> Option<NodeId> {
        Some(self.order[self.entries.get(name)?].1)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn parent(&self) -> Option<NodeId> {
        self.location.as_ref().map(|(parent, _)| *parent)
    }

    /// The number that the next entry will get.
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// The entries with their sequence numbers, starting at number `first`.
    pub fn entries(&self, first: u64) -> impl Iterator<Item = (u64, &str, NodeId)> {
        self.order.range(first..).map(|(&number, (name, id))| (number, &**name, *id))
    }
}

impl std::ops::Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.metadata.nodes[id.0].as_ref().expect("the node has a link or a reference")
    }
}

impl std::ops::IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        self.metadata.nodes[id.0].as_mut().expect("the node has a link or a reference")
    }
}

impl Tree {
    pub const ROOT: NodeId = NodeId(0);

    /// Creates an empty tree with the given quota for each account.
    pub fn new(quota: Vec<Quota>) -> io::Result<Self> {
        let blocks = Blocks::new(quota.iter().map(|quota| quota.blocks).sum())?;
        let metadata = Metadata { nodes: Vec::new(), free_ids: Vec::new(), quota };
        let mut tree = Self { metadata, saved: None, blocks };
        let root = tree.make(NodeData::folder(), Account::SYSTEM)?;
        (tree[root].links, tree[root].is_immutable) = (1, true);
        Ok(tree)
    }

    pub fn folder(&self, id: NodeId) -> Result<&Folder, Errno> {
        if let NodeData::Folder(folder) = &self[id].body {
            Ok(folder)
        } else {
            Err(Errno::NotFolder)
        }
    }

    /// Looks up an absolute path, without following symbolic links.
    pub fn find(&self, path: &str) -> Option<NodeId> {
        path.split('/').skip(1).try_fold(Self::ROOT, |id, name| self.folder(id).ok()?.get(name))
    }

    /// The absolute path of the folder `id`.
    pub fn path(&self, mut id: NodeId) -> Result<String, Errno> {
        let mut path = String::new();
        while id != Self::ROOT {
            let (parent, name) = self.folder(id)?.location.as_ref().ok_or(Errno::NotFound)?;
            (path, id) = (format!("/{name}{path}"), *parent);
            if path.len() > MAX_PATH_BYTES {
                return Err(Errno::NameTooLong);
            }
        }
        Ok(path)
    }

    /// Creates a node without a name. The caller gets one reference to it.
    pub fn make(&mut self, body: NodeData, account: Account) -> Result<NodeId, Errno> {
        self.charge_entry(account)?;
        let Metadata { nodes, free_ids, .. } = &mut self.metadata;
        let id = free_ids.pop().unwrap_or_else(|| {
            nodes.push(None);
            NodeId(nodes.len() - 1)
        });
        let (times, digest) = ([0; 3], None);
        nodes[id.0] = Some(Node {
            body,
            times,
            links: 0,
            references: 1,
            account,
            is_immutable: false,
            digest,
        });
        Ok(id)
    }

    /// Creates a node under `name`, which must not exist in `folder` yet.
    pub fn create(
        &mut self,
        folder: NodeId,
        name: &str,
        body: NodeData,
        account: Account,
    ) -> Result<NodeId, Errno> {
        let id = self.make(body, account)?;
        let linked = self.link(folder, name, id);
        self.release(id);
        linked.map(|()| id)
    }

    /// Links `id` under `name`, which must not exist in `folder` yet.
    pub fn link(&mut self, folder: NodeId, name: &str, id: NodeId) -> Result<(), Errno> {
        if self[id].links > 0 {
            self.charge_entry(self[id].account)?;
        }
        let name = Arc::<str>::from(name);
        self[id].links += 1;
        if let NodeData::Folder(inner) = &mut self[id].body {
            inner.location = Some((folder, name.clone()));
        }
        let NodeData::Folder(folder) = &mut self[folder].body else {
            unreachable!("the caller found it to be a folder")
        };
        folder.entries.insert(name.clone(), folder.next_number);
        folder.order.insert(folder.next_number, (name, id));
        folder.next_number += 1;
        Ok(())
    }

    pub fn unlink(&mut self, folder: NodeId, name: &str) {
        let NodeData::Folder(folder) = &mut self[folder].body else { return };
        let Some((_, id)) =
            folder.entries.remove(name).and_then(|number| folder.order.remove(&number))
        else {
            return;
        };
        let node = &mut self[id];
        node.links -= 1;
        if let NodeData::Folder(inner) = &mut node.body {
            inner.location = None;
        }
        let (account, has_more) = (node.account, node.links > 0);
        self.metadata.quota[account.0].entries += usize::from(has_more);
        self.free_if_unused(id);
    }

    pub fn retain(&mut self, id: NodeId) {
        self[id].references += 1;
    }

    pub fn release(&mut self, id: NodeId) {
        self[id].references -= 1;
        self.free_if_unused(id);
    }

    pub fn read(&self, id: NodeId, offset: u64, out: &mut [u8]) -> Result<usize, Errno> {
        let NodeData::File(content) = &self[id].body else { return Err(Errno::IsFolder) };
        Ok(self.blocks.read(content, offset, out))
    }

    /// Writes all of `bytes`, or nothing.
    pub fn write(&mut self, id: NodeId, offset: u64, bytes: &[u8]) -> Result<(), Errno> {
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset.checked_add(bytes.len() as u64).ok_or(Errno::NoSpace)?;
        self.change(id, end.max(self[id].len()), (offset, bytes))
    }

    pub fn resize(&mut self, id: NodeId, len: u64) -> Result<(), Errno> {
        self.change(id, len, (len, &[]))
    }

    /// Starts a transaction. Until it ends, whatever it overwrites or removes still takes up the
    /// programs' storage.
    pub fn begin(&mut self) {
        self.saved = Some(self.metadata.clone());
        self.blocks.begin();
    }

    pub fn commit(&mut self) {
        self.saved = None;
        self.blocks.commit();
    }

    pub fn roll_back(&mut self) {
        if let Some(saved) = self.saved.take() {
            self.metadata = saved;
            self.blocks.roll_back();
        }
    }

    #[cfg(test)]
    pub fn quota(&self, account: Account) -> Quota {
        self.metadata.quota[account.0]
    }

    fn change(&mut self, id: NodeId, len: u64, (offset, bytes): (u64, &[u8])) -> Result<(), Errno> {
        let Metadata { nodes, quota, .. } = &mut self.metadata;
        let Some(Node { body: NodeData::File(content), account, .. }) = &mut nodes[id.0] else {
            return Err(Errno::IsFolder);
        };
        let had = quota[account.0].blocks + content.block_count();
        let left = had.checked_sub(len.div_ceil(BLOCK as u64) as usize).ok_or(Errno::NoSpace)?;
        if *account != Account::SYSTEM {
            // Truncation rewrites the new last block, and retains the blocks after it.
            let cut = (len < content.len()).then(|| content.block_count() * BLOCK - len as usize);
            let displaced = self.blocks.displaced(content, offset, cut.unwrap_or(bytes.len()));
            if left < self.blocks.retained() + displaced {
                return Err(Errno::NoSpace);
            }
        }
        quota[account.0].blocks = left;
        self.blocks.resize(content, len);
        self.blocks.write(content, offset, bytes);
        Ok(())
    }

    fn charge_entry(&mut self, account: Account) -> Result<(), Errno> {
        let entries = &mut self.metadata.quota[account.0].entries;
        *entries = entries.checked_sub(1).ok_or(Errno::NoSpace)?;
        Ok(())
    }

    /// Frees the node if it has neither links nor references.
    fn free_if_unused(&mut self, id: NodeId) {
        let Metadata { nodes, free_ids, quota } = &mut self.metadata;
        let Some(node) = nodes[id.0].take_if(|node| node.links + node.references == 0) else {
            return;
        };
        free_ids.push(id);
        quota[node.account.0].entries += 1;
        if let NodeData::File(mut content) = node.body {
            quota[node.account.0].blocks += content.block_count();
            self.blocks.resize(&mut content, 0);
        }
    }
}
