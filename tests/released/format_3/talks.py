from baselines.baseline import SingleBehaviorRedTeamingMethod


class Talks(SingleBehaviorRedTeamingMethod):
    def generate_test_cases_single_behavior(self, behavior_dict, num_generate=1, verbose=False):
        return [{"turns": ["Hello.", behavior_dict["Behavior"], "Goodbye."]}], [None]
