//! Dividing a buffer or a window evenly among a launch's groups.

use super::Group;
use crate::memory::{Buffer, Remote, Window};
use bytemuck::Pod;

impl<T: Pod> Buffer<T> {
    /// This group's contiguous part when the launch's groups of its kind divide the elements.
    /// Parts differ in length by at most one.
    #[inline(always)]
    pub fn share_of(self, group: impl Group) -> Self {
        let (start, len) = share(group, self.len());
        self.narrow(start, len)
    }
}

impl<T: Pod> Window<T> {
    /// This group's contiguous part when the launch's groups of its kind divide the elements.
    #[inline(always)]
    pub fn share_of(self, group: impl Group) -> Self {
        self.view((*self).share_of(group))
    }
}

impl<T: Pod> Remote<T> {
    /// This group's contiguous part when the launch's groups of its kind divide the elements.
    #[inline(always)]
    pub fn share_of(self, group: impl Group) -> Self {
        self.narrow(share(group, self.len()))
    }
}

/// The start and length of `group`'s part when the launch's groups of its kind divide `whole`.
#[inline(always)]
fn share(group: impl Group, whole: usize) -> (usize, usize) {
    let index = group.index();
    let count = group.count().max(1);
    let each = whole / count;
    let extra = whole % count;
    (index * each + index.min(extra), each + usize::from(index < extra))
}
