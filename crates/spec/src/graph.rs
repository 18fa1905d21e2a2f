//! The order of a workflow's steps, by position. Nothing here recurses, so a chain may be of any length.

use crate::{Invalid, Period, Problem, Workflow, suggest};

#[derive(Debug)]
pub struct Graph {
    before: Vec<Vec<usize>>,
    after: Vec<Vec<usize>>,
}

impl Graph {
    /// Each step of a gang waits for all that any of them does. Names that match no step are left out.
    pub fn of(workflow: &Workflow) -> Self {
        let positions = |step: &crate::Step| {
            step.after.iter().filter_map(|name| workflow.steps.get_index_of(name)).collect()
        };
        let mut before: Vec<Vec<usize>> = workflow.steps.values().map(positions).collect();
        for gang in workflow.gangs() {
            let all: std::collections::BTreeSet<_> =
                gang.iter().flat_map(|step| &before[*step]).copied().collect();
            gang.into_iter().for_each(|step| before[step] = all.iter().copied().collect());
        }
        let mut after = vec![Vec::new(); before.len()];
        for (position, before) in before.iter_mut().enumerate() {
            before.sort_unstable();
            before.dedup();
            before.iter().for_each(|earlier| after[*earlier].push(position));
        }
        Self { before, after }
    }

    /// For each step, the longest that it and those after it take, one after another.
    pub fn longest_paths(&self, takes: impl Fn(usize) -> Period) -> Vec<Period> {
        let mut paths = vec![Period(0); self.after.len()];
        let mut unknown: Vec<_> = self.after.iter().map(Vec::len).collect();
        let mut known: Vec<_> = (0..paths.len()).filter(|step| unknown[*step] == 0).collect();
        while let Some(step) = known.pop() {
            paths[step].0 += takes(step).0;
            for &earlier in &self.before[step] {
                (paths[earlier], unknown[earlier]) = (paths[earlier].max(paths[step]), unknown[earlier] - 1);
                known.extend((unknown[earlier] == 0).then_some(earlier));
            }
        }
        paths
    }

    /// The steps that `step` waits for.
    pub fn before(&self, step: usize) -> &[usize] {
        &self.before[step]
    }

    /// The steps that wait for `step`.
    pub fn after(&self, step: usize) -> &[usize] {
        &self.after[step]
    }

    /// Every step that any of `steps` waits for, however indirectly.
    pub fn ancestors(&self, steps: &[usize]) -> Vec<usize> {
        Self::reach(&self.before, steps)
    }

    /// Every step that waits for any of `steps`, however indirectly.
    pub fn descendants(&self, steps: &[usize]) -> Vec<usize> {
        Self::reach(&self.after, steps)
    }

    fn reach(edges: &[Vec<usize>], steps: &[usize]) -> Vec<usize> {
        let mut seen = vec![false; edges.len()];
        let (mut found, mut open) = (Vec::new(), steps.to_vec());
        while let Some(step) = open.pop() {
            for &next in &edges[step] {
                if !std::mem::replace(&mut seen[next], true) {
                    found.push(next);
                    open.push(next);
                }
            }
        }
        found
    }

    /// One cycle from each tangle, each step followed by one that it waits for.
    fn cycles(&self) -> Vec<Vec<usize>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            Unseen,
            OnPath(usize),
            Done,
        }
        let mut marks = vec![Mark::Unseen; self.before.len()];
        let mut cycles = Vec::new();
        for start in 0..marks.len() {
            let mut path = Vec::new();
            let mut next = Some(start);
            loop {
                match next.map(|step| (step, marks[step])) {
                    Some((step, Mark::Unseen)) => {
                        marks[step] = Mark::OnPath(path.len());
                        path.push((step, self.before[step].iter()));
                    }
                    Some((_, Mark::OnPath(from))) => {
                        cycles.push(path[from..].iter().map(|(step, _)| *step).collect());
                        path.drain(from..).for_each(|(step, _)| marks[step] = Mark::Done);
                    }
                    Some((_, Mark::Done)) => {}
                    None => path.pop().into_iter().for_each(|(step, _)| marks[step] = Mark::Done),
                }
                let Some((_, earlier)) = path.last_mut() else { break };
                next = earlier.next().copied();
            }
        }
        cycles
    }

    /// Missing steps and cycles.
    pub(crate) fn problems(workflow: &Workflow) -> impl Iterator<Item = Problem> {
        let steps = &workflow.steps;
        let at_edge =
            |invalid: Invalid, step: &str, at: usize| invalid.at(["steps", step, "after", &at.to_string()]);
        let missing = steps.iter().flat_map(move |(name, step)| {
            let unknown = step.after.iter().enumerate().filter(|(_, earlier)| !steps.contains_key(*earlier));
            unknown.map(move |(at, earlier)| {
                let hint = suggest(
                    earlier.as_str(),
                    steps.keys().filter(|other| *other != name).map(|name| name.as_str()),
                );
                at_edge(Invalid::new(format!("there is no step `{earlier}`")).hint(hint), name.as_str(), at)
            })
        });
        let cycles = Self::of(workflow).cycles().into_iter().map(move |cycle| {
            const NAMED: usize = 20;
            let name = |turn: usize| workflow.step(cycle[turn % cycle.len()]).0.as_str();
            let mut names: Vec<_> = (0..cycle.len().min(NAMED)).map(name).collect();
            names.extend((cycle.len() > NAMED).then_some("…").into_iter().chain([name(0)]));
            let invalid = Invalid::new(format!("these steps form a cycle: {}", names.join(" → ")));
            let at =
                steps[cycle[0]].after.iter().position(|earlier| earlier.as_str() == name(1)).unwrap_or(0);
            let has_gang = cycle.iter().any(|step| workflow.step(*step).1.task.gang.is_some());
            let gangs =
                if has_gang { " (the steps of a gang wait for all that any of them does)" } else { "" };
            at_edge(
                invalid.hint(format!("each waits for the next{gangs}; remove one of them from `after`")),
                name(0),
                at,
            )
        });
        missing.chain(cycles)
    }
}
