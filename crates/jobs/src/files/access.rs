//! One program's view of the tree, with its permissions enforced.
//!
//! Permissions are checked on the resolved path, after every symbolic link and `..`. A path that
//! the program may not access gives the same error whether it exists or not.

use cloister_protocol::job::policy::{
    JobPaths, MAX_NAME_BYTES, MAX_PATH_BYTES, PolicySpec, Program, RECORDS,
};

use super::{Account, Errno, NodeData, NodeId, Tree};

const MAX_LINKS: usize = 32;

pub struct Access {
    read: JobPaths,
    write: JobPaths,
    /// Files that parties upload. A program cannot create these, even if it may write their folder.
    inputs: JobPaths,
    /// The account that is charged for what the program creates.
    account: Account,
}

/// The result of resolving a path.
pub struct Resolved {
    pub path: String,
    pub node: Option<NodeId>,
    /// `None` if the path ended in `.` or `..`.
    parent: Option<NodeId>,
    /// Whether the path ended in a slash.
    wants_folder: bool,
}

#[derive(Clone, Copy, Default)]
pub struct OpenOptions {
    pub reads: bool,
    pub writes: bool,
    pub creates: bool,
    pub is_exclusive: bool,
    pub truncates: bool,
    pub wants_folder: bool,
    pub follows: bool,
}

impl Resolved {
    pub fn existing(&self) -> Result<NodeId, Errno> {
        self.node.ok_or(Errno::NotFound)
    }

    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Access {
    pub fn new(terms: &PolicySpec, program: &Program, account: Account) -> Self {
        let (read, write) = (program.read.clone(), program.write.clone());
        Self { read, write, inputs: terms.inputs(), account }
    }

    /// Resolves `name` relative to the folder `base`, which it cannot escape. `follows` says
    /// whether to follow a symbolic link in the last component.
    pub fn resolve(
        &self,
        tree: &Tree,
        base: NodeId,
        name: &str,
        follows: bool,
    ) -> Result<Resolved, Errno> {
        let wants_folder = name.ends_with('/');
        let mut found =
            Resolved { path: tree.path(base)?, node: Some(base), parent: None, wants_folder };
        let (mut pending, floor, mut links) = (Vec::new(), found.path.len(), 0);
        push(&mut pending, name)?;
        while let Some(name) = pending.pop() {
            let at = found.existing()?;
            let folder = tree.folder(at)?;
            found.parent = None;
            if name == ".." {
                let end = found.path.rfind('/').filter(|&end| end >= floor);
                found.path.truncate(end.ok_or(Errno::NotCapable)?);
                found.node = folder.parent();
            } else if name != "." {
                let before = found.path.len();
                found.path.extend(["/", name]);
                if name.len() > MAX_NAME_BYTES || found.path.len() > MAX_PATH_BYTES {
                    return Err(Errno::NameTooLong);
                }
                require(self.is_visible(&found.path) || self.write.cover(&found.path))?;
                (found.node, found.parent) = (folder.get(name), Some(at));
                if let Some(NodeData::Link(target)) = found.node.map(|id| &tree[id].body)
                    && (follows || wants_folder || !pending.is_empty())
                {
                    require(self.read.cover(&found.path))?;
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Errno::Loop);
                    }
                    found.wants_folder |= pending.is_empty() && target.ends_with('/');
                    push(&mut pending, target)?;
                    found.path.truncate(before);
                    found.node = Some(at);
                }
            }
        }
        match found.node {
            Some(id) if found.wants_folder && !tree[id].is_folder() => Err(Errno::NotFolder),
            _ => Ok(found),
        }
    }

    /// Whether `path` is visible in its folder's listing.
    pub fn is_visible(&self, path: &str) -> bool {
        self.read.cover(path) || self.read.lie_in(path) || self.write.lie_in(path)
    }

    /// Opens or creates a node. The caller gets one reference to it.
    pub fn open(
        &self,
        tree: &mut Tree,
        (base, name): (NodeId, &str),
        how: OpenOptions,
        now: u64,
    ) -> Result<(NodeId, Resolved), Errno> {
        let is_exclusive = how.creates && how.is_exclusive;
        let found = self.resolve(tree, base, name, how.follows && !is_exclusive)?;
        let id = match found.node.map(|id| (id, &tree[id].body)) {
            Some(_) if is_exclusive => return Err(Errno::Exists),
            Some((_, NodeData::Folder(_))) if how.writes || how.truncates || how.creates => {
                return Err(Errno::IsFolder);
            }
            Some((id, NodeData::Folder(_))) => id,
            Some((_, NodeData::Link(_))) => return Err(Errno::Loop),
            Some(_) if how.wants_folder => return Err(Errno::NotFolder),
            Some((id, NodeData::File(_))) => {
                require(!how.reads || self.read.cover(&found.path))?;
                require(!(how.writes || how.truncates) || self.may_change(tree, &found))?;
                if how.truncates {
                    tree.resize(id, 0)?;
                    tree[id].times[1..].fill(now);
                }
                id
            }
            None if !how.creates => return Err(Errno::NotFound),
            None if how.wants_folder => return Err(Errno::Invalid),
            None => {
                require(!how.reads || self.read.cover(&found.path))?;
                self.create(tree, &found, NodeData::file(), now)?
            }
        };
        tree.retain(id);
        Ok((id, found))
    }

    pub fn create(
        &self,
        tree: &mut Tree,
        found: &Resolved,
        body: NodeData,
        now: u64,
    ) -> Result<NodeId, Errno> {
        let parent = self.check_creatable(tree, found, matches!(body, NodeData::Folder(_)))?;
        let id = tree.create(parent, found.name(), body, self.account)?;
        tree[id].times = [now; 3];
        touch(tree, parent, now);
        Ok(id)
    }

    /// Creates a hard link. Each path would lend its permissions to the other, so the program needs
    /// read and write permission on both.
    pub fn link(
        &self,
        tree: &mut Tree,
        from: &Resolved,
        to: &Resolved,
        now: u64,
    ) -> Result<(), Errno> {
        let id = from.existing()?;
        if tree[id].is_folder() {
            return Err(Errno::NotPermitted);
        }
        let parent = self.check_creatable(tree, to, false)?;
        require(
            self.may_change(tree, from) && self.read.cover(&from.path) && self.read.cover(&to.path),
        )?;
        tree.link(parent, to.name(), id)?;
        touch(tree, parent, now);
        Ok(())
    }

    pub fn remove(
        &self,
        tree: &mut Tree,
        found: &Resolved,
        is_folder: bool,
        now: u64,
    ) -> Result<(), Errno> {
        let id = found.existing()?;
        self.check_removable(tree, found, id, is_folder)?;
        let parent = found.parent.ok_or(Errno::Invalid)?;
        tree.unlink(parent, found.name());
        touch(tree, parent, now);
        Ok(())
    }

    /// Renames a node. Besides write permission on both paths, this needs read permission on
    /// `from`, as a copy would.
    pub fn rename(
        &self,
        tree: &mut Tree,
        from: &Resolved,
        to: &Resolved,
        now: u64,
    ) -> Result<(), Errno> {
        let id = from.existing()?;
        let (is_folder, (old, new)) =
            (tree[id].is_folder(), from.parent.zip(to.parent).ok_or(Errno::Invalid)?);
        require(
            self.may_change(tree, from) && self.read.cover(&from.path) && self.may_change(tree, to),
        )?;
        require(!is_folder || self.may_create_folder(&to.path))?;
        if to.wants_folder && !is_folder {
            return Err(Errno::NotFolder);
        } else if to.path.strip_prefix(&from.path).is_some_and(|rest| rest.starts_with('/')) {
            return Err(Errno::Invalid);
        }
        match to.node {
            Some(same) if same == id => return Ok(()),
            Some(other) => self.check_removable(tree, to, other, is_folder)?,
            None => {}
        }
        tree.retain(id);
        tree.unlink(new, to.name());
        tree.unlink(old, from.name());
        tree.link(new, to.name(), id).expect("it takes the entry that it gave up");
        tree.release(id);
        [old, new].into_iter().for_each(|folder| touch(tree, folder, now));
        Ok(())
    }

    /// The target of a symbolic link.
    pub fn target<'a>(&self, tree: &'a Tree, found: &Resolved) -> Result<&'a str, Errno> {
        let NodeData::Link(target) = &tree[found.existing()?].body else {
            return Err(Errno::Invalid);
        };
        require(self.read.cover(&found.path)).map(|()| &**target)
    }

    /// Whether the program may create, change and remove this path.
    pub fn may_change(&self, tree: &Tree, Resolved { path, node, .. }: &Resolved) -> bool {
        self.write.cover(path)
            && !path.starts_with(RECORDS)
            && !self.inputs.cover(path)
            // Replacing an input's folder with a link or another folder could forge an optional
            // input.
            && (path.is_empty() || !self.inputs.lie_in(path))
            && node.is_none_or(|id| !tree[id].is_immutable)
    }

    /// Whether the program may have a folder at `path`. Permission to write one file does not
    /// extend to the content of a folder of that name.
    fn may_create_folder(&self, path: &str) -> bool {
        self.write.iter().any(|job_path| job_path.is_folder() && job_path.covers(path))
    }

    /// Checks that `found` may be created, and returns its parent folder.
    fn check_creatable(
        &self,
        tree: &Tree,
        found: &Resolved,
        is_folder: bool,
    ) -> Result<NodeId, Errno> {
        let parent = found.parent.filter(|_| found.node.is_none()).ok_or(Errno::Exists)?;
        if found.wants_folder && !is_folder {
            return Err(Errno::NotFound);
        }
        require(self.may_change(tree, found) && (!is_folder || self.may_create_folder(&found.path)))
            .map(|()| parent)
    }

    fn check_removable(
        &self,
        tree: &Tree,
        found: &Resolved,
        id: NodeId,
        is_folder: bool,
    ) -> Result<(), Errno> {
        match tree.folder(id) {
            Ok(_) if !is_folder => Err(Errno::IsFolder),
            Err(errno) if is_folder => Err(errno),
            _ if !self.may_change(tree, found) => Err(Errno::Access),
            Ok(folder) if !folder.is_empty() => Err(Errno::NotEmpty),
            _ => Ok(()),
        }
    }
}

/// Puts the parts of a relative path on a stack, the first on top.
fn push<'a>(pending: &mut Vec<&'a str>, path: &'a str) -> Result<(), Errno> {
    match path {
        "" => return Err(Errno::NotFound),
        _ if path.len() > MAX_PATH_BYTES => return Err(Errno::NameTooLong),
        _ if path.starts_with('/') => return Err(Errno::NotCapable),
        _ if path.contains('\0') => return Err(Errno::Invalid),
        _ => pending.extend(path.rsplit('/').filter(|part| !part.is_empty())),
    }
    Ok(())
}

fn require(is_allowed: bool) -> Result<(), Errno> {
    if is_allowed { Ok(()) } else { Err(Errno::Access) }
}

/// Updates a folder's times. Immutable folders keep theirs, since programs without permissions
/// inside them can see those times.
fn touch(tree: &mut Tree, folder: NodeId, now: u64) {
    if !tree[folder].is_immutable {
        tree[folder].times[1..].fill(now);
    }
}
